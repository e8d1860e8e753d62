/* Decodes a .vqs file to a 16-bit WAV file. */
#include <stdlib.h>

#include "files.h"
#include "vqspeech.h"
#include "wav.h"

const char PROGRAM_NAME[] = "vqs_decode";

static const char USAGE[] =
    "usage: vqs_decode MODEL [CODEBOOK.vqb] INPUT.vqs OUTPUT.wav\n"
    "MODEL is the .vqm file of INPUT's codebook. Concatenated files may need several.\n"
    "For a derived codebook, which INPUT may embed, it is that of the base.\n"
    "INPUT and OUTPUT may be - for standard input and output.\n";

typedef struct {
    VqsModel *models[VQS_MAX_MODELS];
    int count;
    /* The MODEL arguments, each of which may be the base of an embedded codebook. */
    const char *paths[VQS_MAX_MODELS];
    int path_count;
} ModelList;

static int has_model(const ModelList *list, uint16_t prefix) {
    for (int index = 0; index < list->count; index++) {
        const uint8_t *identity = vqs_model_get_info(list->models[index])->identity;
        if ((identity[0] << 8 | identity[1]) == prefix) return 1;
    }
    return 0;
}

static _Noreturn void report_missing_model(const char *path, uint16_t prefix) {
    const char *name = vqs_get_bundled_model_name(prefix);
    if (name) exit_with_error(path, "the file needs a bundled codebook: pass %s.vqm", name);
    exit_with_error(path,
                    "the file needs the codebook whose identity begins %04x: pass its .vqb file "
                    "after the .vqm file of its base, or convert it with `vqspeech export`",
                    prefix);
}

/* For each part of the file `data` that `list` has no model for, adds the model of the embedded
 * codebook. */
static void add_embedded_models(ModelList *list, const char *path, const uint8_t *data,
                                size_t size) {
    int part_count = check_status(vqs_file_list_codebooks(data, size, NULL, 0), path);
    uint16_t *prefixes = resize_memory(NULL, (size_t)part_count * sizeof *prefixes);
    vqs_file_list_codebooks(data, size, prefixes, part_count);
    for (int part = 0; part < part_count; part++) {
        if (has_model(list, prefixes[part])) continue;
        const uint8_t *delta;
        int delta_size = vqs_file_find_codebook(data, size, prefixes[part], &delta);
        if (delta_size <= 0 || list->count == VQS_MAX_MODELS)
            report_missing_model(path, prefixes[part]);
        list->models[list->count++] = load_derived_model(list->paths, list->path_count, delta,
                                                         (size_t)delta_size, path, VQS_DECODING);
    }
    free(prefixes);
}

int main(int argc, char **argv) {
    int input_index = argc - 2;
    if (input_index < 2 || input_index > 1 + VQS_MAX_MODELS) {
        fputs(USAGE, stderr);
        return 2;
    }
    const char *input_path = argv[input_index], *output_path = argv[argc - 1];
    ModelList list = {0};
    for (int index = 1; index < input_index; index++) {
        const char *model_path = list.paths[list.path_count++] = argv[index];
        int has_delta = index + 1 < input_index && is_codebook_path(argv[index + 1]);
        list.models[list.count++] =
            load_model(model_path, has_delta ? argv[++index] : NULL, VQS_DECODING);
    }
    size_t size;
    uint8_t *data = read_file(input_path, &size);
    int status;
    VqsFileDecoder *decoder =
        vqs_file_decoder_create(list.models, list.count, data, size, 0, &status);
    if (status == VQS_ERROR_WRONG_MODEL) {
        add_embedded_models(&list, input_path, data, size);
        decoder = vqs_file_decoder_create(list.models, list.count, data, size, 0, &status);
    }
    check_status(status, input_path);

    open_output(output_path, argv + 1, argc - 2);
    write_wav_header(vqs_file_decoder_get_sample_rate(decoder),
                     vqs_file_decoder_get_sample_count(decoder));
    float samples[WAV_CHUNK_FRAMES];
    int count;
    while ((count = vqs_file_decoder_read(decoder, samples, WAV_CHUNK_FRAMES)) > 0) {
        write_wav_samples(samples, count);
    }
    check_status(count, input_path);
    commit_output();

    vqs_file_decoder_destroy(decoder);
    free(data);
    while (list.count--) vqs_model_destroy(list.models[list.count]);
    return EXIT_SUCCESS;
}
