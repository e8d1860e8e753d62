#define _XOPEN_SOURCE 700
#include "files.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef _WIN32
#include <fcntl.h>
#include <windows.h>
#define lstat stat
#endif

enum { INITIAL_READ_BYTES = 1 << 16, MAX_SUFFIX_BYTES = 32 };

static FILE *output_file;
/* The path as given, and that of the file which the temporary file replaces. */
static const char *output_path, *target_path;
/* NULL unless a temporary file is being written. */
static char *volatile temporary_path;

_Noreturn void exit_with_error(const char *subject, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s: %s: ", PROGRAM_NAME, subject);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    if (output_file) fclose(output_file);
    if (temporary_path) unlink(temporary_path);
    exit(EXIT_FAILURE);
}

static _Noreturn void exit_with_system_error(const char *path) {
    exit_with_error(path, "%s", strerror(errno));
}

int check_status(int status, const char *subject) {
    if (status < 0) exit_with_error(subject, "%s", vqs_strerror(status));
    return status;
}

void *resize_memory(void *memory, size_t size) {
    void *resized = realloc(memory, size ? size : 1);
    if (!resized) exit_with_error("realloc", "cannot allocate %zu bytes", size);
    return resized;
}

static FILE *set_binary_mode(FILE *file) {
#ifdef _WIN32
    _setmode(_fileno(file), _O_BINARY);
#endif
    return file;
}

FILE *open_input(const char *path) {
    FILE *file = strcmp(path, "-") ? fopen(path, "rb") : set_binary_mode(stdin);
    if (!file) exit_with_system_error(path);
    return file;
}

uint8_t *read_file(const char *path, size_t *size) {
    FILE *file = open_input(path);
    uint8_t *data = NULL;
    *size = 0;
    for (size_t capacity = INITIAL_READ_BYTES; !feof(file); capacity *= 2) {
        data = resize_memory(data, capacity);
        *size += fread(data + *size, 1, capacity - *size, file);
        if (ferror(file)) exit_with_system_error(path);
    }
    if (file != stdin) fclose(file);
    return resize_memory(data, *size);
}

int is_codebook_path(const char *path) {
    const char *suffix = strrchr(path, '.');
    return suffix && !strcmp(suffix, ".vqb");
}

static void check_model_status(int status, const char *path) {
    if (status != VQS_ERROR_INVALID_MODEL) return;
    if (is_codebook_path(path)) {
        exit_with_error(path, "a codebook is not a model: pass it after the .vqm file of its base, "
                              "or convert it with `vqspeech export`");
    }
    exit_with_error(path, "%s: pass a .vqm file that `vqspeech export` %s has written",
                    vqs_strerror(status), vqs_get_version_string());
}

VqsModel *load_derived_model(const char *const *paths, int path_count, const uint8_t *delta,
                             size_t delta_size, const char *source, int capabilities) {
    int prefix = check_status(vqs_delta_get_base(delta, delta_size), source);
    int status = VQS_ERROR_WRONG_BASE;
    VqsModel *model = NULL;
    for (int index = 0; index < path_count && status == VQS_ERROR_WRONG_BASE; index++) {
        size_t size;
        uint8_t *data = read_file(paths[index], &size);
        model = vqs_model_create_derived(data, size, delta, delta_size, capabilities, &status);
        free(data);
        check_model_status(status, paths[index]);
    }
    const char *name = vqs_get_bundled_model_name((uint16_t)prefix);
    if (status == VQS_ERROR_WRONG_BASE && name) {
        exit_with_error(source, "%s: pass %s.vqm", vqs_strerror(status), name);
    }
    check_status(status, source);
    return model;
}

VqsModel *load_model(const char *path, const char *delta_path, int capabilities) {
    size_t size;
    uint8_t *data = read_file(delta_path ? delta_path : path, &size);
    int status = VQS_OK;
    VqsModel *model = delta_path
                          ? load_derived_model(&path, 1, data, size, delta_path, capabilities)
                          : vqs_model_create(data, size, capabilities, &status);
    free(data);
    check_model_status(status, path);
    check_status(status, path);
    return model;
}

static void handle_signal(int number) {
    if (temporary_path) unlink(temporary_path);
    signal(number, SIG_DFL);
    raise(number);
}

static void install_signal_handlers(void) {
    const int numbers[] = {
        SIGINT,
        SIGTERM,
#ifndef _WIN32
        SIGHUP,
        SIGXFSZ,
#endif
    };
    for (size_t index = 0; index < sizeof numbers / sizeof *numbers; index++) {
        if (signal(numbers[index], handle_signal) == SIG_IGN) signal(numbers[index], SIG_IGN);
    }
}

static int is_same_file(const char *first_path, const char *second_path) {
    struct stat first, second;
    if (stat(first_path, &first) || stat(second_path, &second)) return 0;
    /* Windows reports no inode numbers. */
    if (!first.st_ino) return !strcmp(first_path, second_path);
    return first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

/* Returns `path` with its symbolic links resolved, or else `path` itself. */
static const char *resolve_links(const char *path) {
#ifndef _WIN32
    static char resolved_path[PATH_MAX];
    /* /dev/stdout and /dev/fd/N are links to a file that the parent process holds open. */
    int may_be_descriptor = !strncmp(path, "/dev/", 5) || !strncmp(path, "/proc/", 6);
    if (!may_be_descriptor && realpath(path, resolved_path)) return resolved_path;
#endif
    return path;
}

void open_output(const char *path, char *const *input_paths, int input_count) {
    output_path = path;
    target_path = resolve_links(path);
    struct stat status;
    int target_exists = !lstat(target_path, &status);
    for (int index = 0; index < input_count; index++) {
        if (is_same_file(path, input_paths[index])) {
            exit_with_error(path, "the output would replace an input: choose another path");
        }
    }
    if (!strcmp(path, "-")) {
        output_file = set_binary_mode(stdout);
    } else if (target_exists && !S_ISREG(status.st_mode)) {
        /* Renaming would replace a device, a pipe or a link such as /dev/stdout. */
        output_file = fopen(path, "wb");
    } else {
        char *name = resize_memory(NULL, strlen(target_path) + MAX_SUFFIX_BYTES);
        sprintf(name, "%s.%ld.tmp", target_path, (long)getpid());
        temporary_path = name;
        install_signal_handlers();
        output_file = fopen(name, "wb");
#ifndef _WIN32
        /* A failure is ignored, since some file systems have no permissions. */
        if (output_file && target_exists) fchmod(fileno(output_file), status.st_mode & 0777);
#endif
    }
    if (!output_file) exit_with_system_error(path);
}

void write_output(const void *data, size_t size) {
    if (fwrite(data, 1, size, output_file) < size) exit_with_system_error(output_path);
}

void commit_output(void) {
    int has_failed = fclose(output_file);
    output_file = NULL;
    if (has_failed) exit_with_system_error(output_path);
    char *name = temporary_path;
    if (!name) return;
#ifdef _WIN32
    if (!MoveFileExA(name, target_path, MOVEFILE_REPLACE_EXISTING)) {
        exit_with_error(output_path, "cannot replace the file: error %lu", GetLastError());
    }
#else
    if (rename(name, target_path)) exit_with_system_error(output_path);
#endif
    temporary_path = NULL;
    free(name);
}
