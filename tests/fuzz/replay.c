/* Usage: fuzz_NAME FILE... Gives each file to a target once, in a build without libFuzzer. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/fuzz/fuzz.h"

int main(int argc, char **argv) {
    for (int index = 1; index < argc; index++) {
        fprintf(stderr, "%s\n", argv[index]);
        FILE *file = fopen(argv[index], "rbe");
        FUZZ_CHECK(file && fseek(file, 0, SEEK_END) == 0);
        size_t size = (size_t)ftell(file);
        rewind(file);
        uint8_t *data = mem_alloc(size, 1);
        FUZZ_CHECK(fread(data, 1, size, file) == size);
        fclose(file);
        LLVMFuzzerTestOneInput(data, size);
        free(data);
    }
    return argc < 2;
}
