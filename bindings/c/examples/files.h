/* Files and error reporting for the examples. A failure prints a message and exits with status 1.
 * The path "-" is standard input or standard output. */
#ifndef FILES_H
#define FILES_H

#include <stdint.h>
#include <stdio.h>

#include "vqspeech.h"

/* The prefix of messages, which each program defines. */
extern const char PROGRAM_NAME[];

/* Prints a message about `subject`, removes any unfinished output, and exits. */
_Noreturn void exit_with_error(const char *subject, const char *format, ...);

/* Returns `status` unless it is one of the library's error codes. */
int check_status(int status, const char *subject);

void *resize_memory(void *memory, size_t size);

FILE *open_input(const char *path);

/* Returns the contents of `path`, which the caller frees. */
uint8_t *read_file(const char *path, size_t *size);

/* Returns whether `path` ends in .vqb. */
int is_codebook_path(const char *path);

/* Returns the model in the .vqm file `path`, with the .vqb file `delta_path` applied unless that is
 * NULL. */
VqsModel *load_model(const char *path, const char *delta_path, int capabilities);

/* Returns the model of `delta`, which is read from the file `source`. One of the .vqm files `paths`
 * must be that of its base. */
VqsModel *load_derived_model(const char *const *paths, int path_count, const uint8_t *delta,
                             size_t delta_size, const char *source, int capabilities);

/* Starts the program's one output file. It replaces `path` only in commit_output, so a failure or
 * an interrupt leaves `path` as it was. `input_paths` are files that `path` must not replace. */
void open_output(const char *path, char *const *input_paths, int input_count);
void write_output(const void *data, size_t size);
void commit_output(void);

#endif
