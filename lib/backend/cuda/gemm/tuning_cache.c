#include "lib/backend/cuda/gemm/tuning_cache.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "lib/base/str.h"

enum { MAX_CHOICES = 1 << 16, LINE_NUMBERS = 5 };

/* systemd's folder for the unit, or the user's. */
static char *cache_folder(void) {
    const char *unit = getenv("CACHE_DIRECTORY"), *user = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    return unit && *unit   ? str_format("%s", unit)
           : user && *user ? str_format("%s/lockstep", user)
           : home && *home ? str_format("%s/.cache/lockstep", home)
                           : NULL;
}

/* A line has the four numbers of a shape, and its place. */
static void read_choices(matmul_choices *self, FILE *file) {
    char line[128];
    for (int32_t lines = 0; lines < MAX_CHOICES && fgets(line, sizeof line, file); lines++) {
        char *at = line;
        int32_t n[LINE_NUMBERS];
        for (int32_t i = 0; i < LINE_NUMBERS; i++) {
            n[i] = (int32_t)strtol(at, &at, 10);
        }
        if (*at == '\n' && n[4] >= 0) {
            VEC_PUSH(&self->known, (matmul_choice){{n[0], n[1], n[2], n[3]}, n[4]});
        }
    }
}

void choices_open(matmul_choices *self, const char *device) {
    char *folder = cache_folder();
    if (!folder) {
        return;
    }
    self->path = str_format("%s/products-%s", folder, device);
    for (char *at = self->path + strlen(folder) + 1; *at; at++) {
        *at = isalnum((unsigned char)*at) ? *at : '-';
    }
    free(folder);
    FILE *file = fopen(self->path, "re");
    if (file) {
        read_choices(self, file);
        fclose(file);
    }
}

void choices_close(matmul_choices *self) {
    free(self->path);
    VEC_FREE(&self->known);
}

int32_t choices_find(const matmul_choices *self, matmul_shape shape) {
    VEC_EACH (choice, &self->known) {
        if (memcmp(&choice->shape, &shape, sizeof shape) == 0) {
            return choice->place;
        }
    }
    return -1;
}

/* Ranks append whole lines, so they need no lock. A file that cannot be written only means timing again next time. */
void choices_add(matmul_choices *self, matmul_choice choice) {
    VEC_PUSH(&self->known, choice);
    for (char *slash = self->path; slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(self->path, 0700);
        *slash = '/';
    }
    FILE *file = self->path ? fopen(self->path, "ae") : NULL;
    if (file) {
        const matmul_shape *shape = &choice.shape;
        fprintf(file, "%d %d %d %d %d\n", shape->rows, shape->outputs, shape->inputs, shape->kind, choice.place);
        fclose(file);
    }
}
