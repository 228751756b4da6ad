#include "lib/base/json/scan.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <string.h>

typedef struct {
    str original;
    char *at; /* in out->text, whose terminator no rule accepts */
    json_rules rules;
    size_t values;
    json_scanned *out;
} scanner;

static status scan_value(scanner *self, int depth);

static size_t offset_of(const scanner *self) {
    return (size_t)(self->at - self->out->text);
}

static status located(const scanner *self, status cause) {
    size_t line = 1, column = 1;
    for (size_t i = 0; i < offset_of(self); i++) {
        char byte = self->original.ptr[i];
        line += byte == '\n';
        column = byte == '\n' ? 1 : column + ((byte & 0xC0) != 0x80);
    }
    status error = status_fail(cause->code, "%s at line %zu, column %zu", cause->message, line, column);
    status_free(cause);
    return error;
}

static status invalid(const scanner *self, const char *cause) {
    return located(self, status_fail(STATUS_INVALID, "invalid JSON: %s", cause));
}

static status expected(const scanner *self, const char *what) {
    bool ended = offset_of(self) == self->original.len;
    return located(
        self, status_fail(STATUS_INVALID, "invalid JSON: expected %s%s", what, ended ? ", but the text ends" : ""));
}

static void skip_space(scanner *self) {
    while (*self->at == ' ' || *self->at == '\n' || *self->at == '\r' || *self->at == '\t') {
        self->at++;
    }
}

static bool take(scanner *self, char byte) {
    bool found = *self->at == byte;
    self->at += found;
    return found;
}

static bool take_word(scanner *self, str word) {
    bool found =
        *self->at == word.ptr[0] && str_starts_with((str){self->at, self->original.len - offset_of(self)}, word);
    self->at += found ? word.len : 0;
    return found;
}

static bool take_digits(scanner *self) {
    const char *start = self->at;
    while (*self->at >= '0' && *self->at <= '9') {
        self->at++;
    }
    return self->at != start;
}

/* The UTF-16 code unit of the \u escape at `text`, or -1 if there is none. */
static int escaped_unit(const char *text) {
    if (text[0] != '\\' || text[1] != 'u') {
        return -1;
    }
    int unit = 0;
    for (int i = 2; i < JSON_ESCAPE_BYTES; i++) {
        int digit = (unsigned char)text[i];
        if (!isxdigit(digit)) {
            return -1;
        }
        unit = unit * 16 + (isdigit(digit) ? digit - '0' : tolower(digit) - 'a' + 10);
    }
    return unit;
}

static bool is_high_surrogate(int unit) {
    return unit >= 0xD800 && unit < 0xDC00;
}

static bool is_low_surrogate(int unit) {
    return unit >= 0xDC00 && unit < 0xE000;
}

static status scan_escape(scanner *self) {
    if (self->at[1] && strchr("\"\\/bfnrt", self->at[1])) {
        self->at += 2;
        return STATUS_OK;
    }
    int unit = escaped_unit(self->at);
    if (unit < 0) {
        return invalid(self, "a bad escape in a string");
    }
    if (unit == 0) {
        memset(self->at, JSON_NUL_MARK, JSON_ESCAPE_BYTES);
    } else if (is_high_surrogate(unit) && is_low_surrogate(escaped_unit(self->at + JSON_ESCAPE_BYTES))) {
        self->at += JSON_ESCAPE_BYTES;
    } else if (is_high_surrogate(unit) || is_low_surrogate(unit)) {
        static const char replacement[JSON_ESCAPE_BYTES] = {'\\', 'u', 'f', 'f', 'f', 'd'};
        memcpy(self->at, replacement, sizeof replacement);
    }
    self->at += JSON_ESCAPE_BYTES;
    return STATUS_OK;
}

/* From just after the opening quote. */
static status scan_string(scanner *self) {
    while (!take(self, '"')) {
        if (*self->at == '\\') {
            TRY(scan_escape(self));
        } else if ((unsigned char)*self->at >= ' ') {
            self->at++;
        } else if (offset_of(self) == self->original.len) {
            return expected(self, "a closing quote");
        } else {
            return invalid(self, "an unescaped line break or control character in a string");
        }
    }
    return STATUS_OK;
}

/* Keeps the number that was spelled from `start` on, and leaves cJSON a plain 0. */
static void keep_number(scanner *self, char *start, json number) {
    VEC_PUSH(&self->out->numbers, number);
    memset(start, ' ', (size_t)(self->at - start));
    *start = '0';
}

/* A token id, most often: up to nine digits, and nothing more. strtoll would take longer than all else in a prompt. */
static bool take_small_integer(scanner *self) {
    char *start = self->at, *end = start;
    int64_t value = 0;
    while (*end >= '0' && *end <= '9' && end - start < 9) {
        value = value * 10 + (*end++ - '0');
    }
    if (end == start || (*start == '0' && end - start > 1) || (*end != ',' && *end != ']')) {
        return false;
    }
    self->at = end;
    keep_number(self, start, (json){.type = JSON_INTEGER, .integer = value});
    return true;
}

static status scan_number(scanner *self) {
    char *start = self->at;
    take(self, '-');
    if (self->rules.allow_non_finite && (take_word(self, STR("Infinity")) || take_word(self, STR("NaN")))) {
        keep_number(self, start, (json){.type = JSON_REAL, .real = strtod(start, NULL)});
        return STATUS_OK;
    }
    if (!take(self, '0') && !take_digits(self)) {
        return expected(self, self->at == start ? "a value" : "a digit");
    }
    const char *integer_end = self->at;
    if (take(self, '.') && !take_digits(self)) {
        return expected(self, "a digit");
    }
    if (take(self, 'e') || take(self, 'E')) {
        self->at += *self->at == '+' || *self->at == '-';
        if (!take_digits(self)) {
            return expected(self, "a digit");
        }
    }
    errno = 0;
    json number = {.type = JSON_INTEGER, .integer = strtoll(start, NULL, 10)};
    if (self->at != integer_end || errno == ERANGE) {
        number = (json){.type = JSON_REAL, .real = strtod(start, NULL)};
        if (isinf(number.real)) {
            self->at = start;
            return invalid(self, "a number too large to hold");
        }
    }
    keep_number(self, start, number);
    return STATUS_OK;
}

static status scan_key(scanner *self) {
    skip_space(self);
    if (!take(self, '"')) {
        return expected(self, "a key in double quotes");
    }
    TRY(scan_string(self));
    skip_space(self);
    return take(self, ':') ? STATUS_OK : expected(self, "':'");
}

/* For an array whose items are the numbers from `first` on. A prompt may be thousands of token ids, and cJSON would
 * spend more on their nodes than the scan does on reading them. So the whole array is kept as if it were one number. */
static void keep_numbers(scanner *self, char *start, size_t first) {
    size_t count = self->out->numbers.count - first;
    keep_number(self, start, (json){0});
    json *numbers = self->out->numbers.items + first;
    memmove(numbers + 1, numbers, count * sizeof *numbers);
    *numbers = (json){.type = JSON_ARRAY, .count = count};
}

/* From the opening bracket or brace. */
static status scan_container(scanner *self, int depth) {
    if (depth == JSON_MAX_DEPTH) {
        return located(self, status_fail(STATUS_LIMIT, "JSON is nested more than %d levels deep", JSON_MAX_DEPTH));
    }
    char *start = self->at;
    size_t first_number = self->out->numbers.count;
    bool is_object = *self->at++ == '{', only_numbers = !is_object;
    char closer = is_object ? '}' : ']';
    skip_space(self);
    if (take(self, closer)) {
        return STATUS_OK;
    }
    do {
        if (is_object) {
            TRY(scan_key(self));
        }
        skip_space(self);
        only_numbers &= *self->at == '-' || (*self->at >= '0' && *self->at <= '9');
        TRY(scan_value(self, depth + 1));
        skip_space(self);
    } while (take(self, ','));
    if (!take(self, closer)) {
        return expected(self, is_object ? "',' or '}'" : "',' or ']'");
    }
    if (only_numbers) {
        keep_numbers(self, start, first_number);
    }
    return STATUS_OK;
}

static status scan_value(scanner *self, int depth) {
    skip_space(self);
    if (self->values++ == self->rules.max_values) {
        return located(self, status_fail(STATUS_LIMIT, "JSON holds more than %zu values", self->rules.max_values));
    }
    if (take_small_integer(self)) {
        return STATUS_OK;
    }
    if (take(self, '"')) {
        return scan_string(self);
    }
    if (*self->at == '{' || *self->at == '[') {
        return scan_container(self, depth);
    }
    if (take_word(self, STR("true")) || take_word(self, STR("false")) || take_word(self, STR("null"))) {
        return STATUS_OK;
    }
    return scan_number(self);
}

status json_scan(json_scanned *out, str text, json_rules rules) {
    *out = (json_scanned){.text = str_copy(text)};
    scanner self = {.original = text, .at = out->text, .rules = rules, .out = out};
    size_t valid = str_valid_utf8(text);
    if (valid < text.len) {
        self.at += valid;
        return invalid(&self, "a byte that is not UTF-8");
    }
    TRY(scan_value(&self, 0));
    skip_space(&self);
    return offset_of(&self) == text.len ? STATUS_OK : invalid(&self, "more text after the value");
}
