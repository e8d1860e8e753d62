/* What the library's source files share. */
#ifndef VQSPEECH_INTERNAL_H
#define VQSPEECH_INTERNAL_H

#ifdef _WIN32
#define VQS_API __declspec(dllexport)
#else
#define VQS_API __attribute__((visibility("default")))
#endif

#include "kernels.h"
#include "vqspeech.h"

/* Zig has no C library headers for Android, so the library includes only the compiler's own. */
void *malloc(size_t size);
void free(void *memory);
void *memcpy(void *destination, const void *source, size_t size);

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define RETURN_IF_ERROR(expression)                                                                \
    do {                                                                                           \
        int64_t status_ = (expression);                                                            \
        if (status_ < 0) return (int)status_;                                                      \
    } while (0)

/* The packed form of a kernel's struct, which expands to a block of memory. */
typedef struct {
    const uint8_t *data;
    int64_t size;
} Image;

struct VqsModel {
    const Kernels *kernels;
    VqsModelInfo info;
    /* The tables and the images of a capability that was not requested are NULL. */
    DecoderTables *decoder_tables;
    EncoderTables *encoder_tables;
    Image images[IMAGE_KIND_COUNT];
};

/* Returns the fastest kernels that this processor runs. In a virtual machine this is slow, so
 * objects store the result, and functions without an object use BASELINE_KERNELS. */
const Kernels *select_kernels(void);
#define BASELINE_KERNELS (&TARGET_KERNELS[0])

/* Returns the bytes that `image` needs after an object's header, including alignment. */
int64_t count_block_bytes(Image image);

/* Expands `image` at or after `*cursor`, moves `*cursor` past it, and returns the block, or NULL if
 * the image is malformed. */
void *expand_block(Image image, uint8_t **cursor);

/* Returns the size of an object that is a header followed by the model's state of `image_kind`. */
int count_object_bytes(const VqsModel *model, int image_kind, size_t header_size);

/* Expands the model's state of `image_kind` after the header at `object`, or returns NULL. */
void *expand_state(const VqsModel *model, int image_kind, void *object, size_t header_size);

/* Returns `size` bytes, or else NULL with the error in `*status`. `size` may itself be an error. */
void *allocate_object(int size, int *status);

/* Stores `status` in `*error`, and returns `object`. After an error, frees it and returns NULL. */
void *finish_creation(void *object, int status, int *error);

/* Returns whether `count` elements at `data` may be passed to a kernel. */
static inline int is_valid_array(const void *data, int64_t count) {
    return count == 0 || (count > 0 && data != NULL);
}

/* Returns `options`, which may be NULL, with each default filled in. */
FrameOptions resolve_frame_options(const VqsModel *model, const VqsFrameOptions *options);

/* The input that a resampler withholds, which also limits the radius of its filter. */
enum { RESAMPLER_DELAY_MS = 10 };
#define RESAMPLER_IMAGE ((Image){RESAMPLER_IMAGE_DATA, RESAMPLER_IMAGE_BYTES})

#endif
