/* Error messages, the choice of an instruction set, and the memory of objects. */
#include "internal.h"

#ifdef __x86_64__
#include <cpuid.h>

/* The register files that the operating system must save: bits of the XCR0 register. */
enum { XCR0_AVX = 0x06, XCR0_AVX512 = 0xe6 };

static int has_all_bits(unsigned bits, unsigned required) {
    return (bits & required) == required;
}

/* Returns the index in TARGET_KERNELS of the microarchitecture level: baseline, v3 or v4. */
static int detect_target_index(void) {
    unsigned eax, ebx, ecx, edx, xcr0;
    const unsigned leaf_1_features = bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT |
                                     bit_AVX | bit_FMA | bit_F16C | bit_MOVBE | bit_OSXSAVE;
    const unsigned avx512_features =
        bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;

    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has_all_bits(ecx, leaf_1_features)) return 0;
    if (!__get_cpuid(0x80000001, &eax, &ebx, &ecx, &edx) || !(ecx & bit_LZCNT)) return 0;
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return 0;
    __asm__ volatile("xgetbv" : "=a"(xcr0), "=d"(edx) : "c"(0));
    if (!has_all_bits(ebx, bit_AVX2 | bit_BMI | bit_BMI2) || !has_all_bits(xcr0, XCR0_AVX))
        return 0;
    return has_all_bits(ebx, avx512_features) && has_all_bits(xcr0, XCR0_AVX512) ? 2 : 1;
}
#else
static int detect_target_index(void) {
    return 0;
}
#endif

const Kernels *select_kernels(void) {
    return &TARGET_KERNELS[detect_target_index()];
}

const char *vqs_get_instruction_set(void) {
    return select_kernels()->target_name;
}

const char *vqs_get_version_string(void) {
    return VQS_VERSION;
}

const char *vqs_strerror(int status) {
    if (status <= -STATUS_COUNT) return "unknown error code";
    return STATUS_MESSAGES[status < 0 ? -status : VQS_OK];
}

int64_t count_block_bytes(Image image) {
    return BASELINE_KERNELS->get_image_size(image.data, image.size) + BLOCK_ALIGNMENT;
}

void *expand_block(Image image, uint8_t **cursor) {
    uint8_t *block = *cursor + -(uintptr_t)*cursor % BLOCK_ALIGNMENT;
    int64_t size = BASELINE_KERNELS->get_image_size(image.data, image.size);
    if (size < 0 || BASELINE_KERNELS->expand_image(image.data, image.size, block, size) < 0) {
        return NULL;
    }
    *cursor = block + size;
    return block;
}

int count_object_bytes(const VqsModel *model, int image_kind, size_t header_size) {
    if (!model || !model->images[image_kind].data) return VQS_ERROR_INVALID_ARGUMENT;
    int64_t size = (int64_t)header_size + count_block_bytes(model->images[image_kind]);
    return size <= INT32_MAX ? (int)size : VQS_ERROR_INVALID_MODEL;
}

void *expand_state(const VqsModel *model, int image_kind, void *object, size_t header_size) {
    uint8_t *cursor = (uint8_t *)object + header_size;
    return expand_block(model->images[image_kind], &cursor);
}

void *allocate_object(int size, int *status) {
    *status = size < 0 ? size : VQS_ERROR_OUT_OF_MEMORY;
    return size < 0 ? NULL : malloc((size_t)size);
}

void *finish_creation(void *object, int status, int *error) {
    if (error) *error = status;
    if (status == VQS_OK) return object;
    free(object);
    return NULL;
}
