#include "wav.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "files.h"

enum { ENCODING_PCM = 1, ENCODING_FLOAT = 3, ENCODING_A_LAW = 6, ENCODING_MU_LAW = 7 };
enum { ENCODING_EXTENSIBLE = 0xfffe };
enum { MIN_FORMAT_BYTES = 16, EXTENSIBLE_FORMAT_BYTES = 40, HEADER_BYTES = 44 };

/* A channel is inverted if its correlation coefficient with the first channel is below this. */
static const double ANTI_PHASE_CORRELATION = -0.5;
/* A program that writes to a pipe cannot know the length, and stores 0 or at least this. */
static const uint32_t MIN_PLACEHOLDER_SIZE = 0x7ffff000;

static uint64_t read_number(const uint8_t *bytes, int size) {
    uint64_t number = 0;
    while (size--) number = number << 8 | bytes[size];
    return number;
}

static void write_number(uint8_t *bytes, uint64_t number, int size) {
    for (int index = 0; index < size; index++) bytes[index] = (uint8_t)(number >> 8 * index);
}

static size_t read_bytes(WavReader *reader, uint8_t *bytes, size_t size) {
    size_t read_size = fread(bytes, 1, size, reader->file);
    if (ferror(reader->file)) exit_with_error(reader->path, "%s", strerror(errno));
    return read_size;
}

static void read_header_bytes(WavReader *reader, uint8_t *bytes, size_t size) {
    if (read_bytes(reader, bytes, size) < size) {
        exit_with_error(reader->path, "the WAV file ends before its samples");
    }
}

/* Reads the start of a chunk into `bytes`, and skips the rest. A pipe cannot seek. */
static void read_chunk(WavReader *reader, uint64_t size, uint8_t *bytes, size_t capacity) {
    uint8_t skipped[1024];
    for (size += size % 2; size > 0; bytes = skipped, capacity = sizeof skipped) {
        size_t count = size < capacity ? (size_t)size : capacity;
        read_header_bytes(reader, bytes, count);
        size -= count;
    }
}

static void parse_format(WavReader *reader, const uint8_t *format) {
    int encoding = (int)read_number(format, 2), channel_count = (int)read_number(format + 2, 2);
    uint64_t sample_rate = read_number(format + 4, 4);
    int sample_bytes = ((int)read_number(format + 14, 2) + 7) / 8;
    int frame_bytes = (int)read_number(format + 12, 2);
    if (encoding == ENCODING_EXTENSIBLE) encoding = (int)read_number(format + 24, 2);
    int is_companded = encoding == ENCODING_A_LAW || encoding == ENCODING_MU_LAW;
    if (!(encoding == ENCODING_PCM && sample_bytes >= 1 && sample_bytes <= 4) &&
        !(encoding == ENCODING_FLOAT && (sample_bytes == 4 || sample_bytes == 8)) &&
        !(is_companded && sample_bytes == 1)) {
        exit_with_error(reader->path,
                        "WAV encoding 0x%04x with %d-byte samples is not supported: convert the "
                        "file to 16-bit PCM",
                        encoding, sample_bytes);
    }
    if (channel_count < 1 || channel_count > WAV_MAX_CHANNELS || sample_rate > INT32_MAX ||
        frame_bytes != channel_count * sample_bytes) {
        exit_with_error(reader->path, "the WAV header is invalid: %d channels in %d-byte frames",
                        channel_count, frame_bytes);
    }
    reader->encoding = encoding;
    reader->channel_count = channel_count;
    reader->sample_rate = (int)sample_rate;
    reader->sample_bytes = sample_bytes;
}

void open_wav(WavReader *reader, const char *path) {
    *reader = (WavReader){.file = open_input(path), .path = path};
    uint8_t header[12] = {0};
    read_bytes(reader, header, sizeof header);
    if ((memcmp(header, "RIFF", 4) && memcmp(header, "RF64", 4) && memcmp(header, "BW64", 4)) ||
        memcmp(header + 8, "WAVE", 4)) {
        exit_with_error(path, "not a WAV file: convert it, or use `vqspeech encode`");
    }
    uint64_t size, rf64_size = 0;
    for (;;) {
        uint8_t contents[EXTENSIBLE_FORMAT_BYTES] = {0};
        read_header_bytes(reader, header, 8);
        size = read_number(header + 4, 4);
        if (!memcmp(header, "data", 4)) break;
        read_chunk(reader, size, contents, sizeof contents);
        if (!memcmp(header, "fmt ", 4) && size >= MIN_FORMAT_BYTES) parse_format(reader, contents);
        if (!memcmp(header, "ds64", 4)) rf64_size = read_number(contents + 8, 8);
    }
    if (!reader->channel_count) exit_with_error(path, "the WAV file has no format chunk");
    int is_placeholder = size == 0 || size >= MIN_PLACEHOLDER_SIZE;
    reader->remaining_bytes = rf64_size ? rf64_size : is_placeholder ? UINT64_MAX : size;
    size_t frame_bytes = (size_t)(reader->channel_count * reader->sample_bytes);
    reader->buffer = resize_memory(NULL, WAV_CHUNK_FRAMES * frame_bytes);
}

/* Expands an A-law or mu-law code as ITU-T G.711 does. */
static double expand_code(int code, int encoding) {
    int bits = encoding == ENCODING_A_LAW ? code ^ 0x55 : ~code;
    int exponent = bits >> 4 & 7, mantissa = 2 * (bits & 15) + 1;
    int magnitude = encoding == ENCODING_MU_LAW ? (((mantissa + 32) << exponent) - 33) * 4
                    : exponent                  ? ((mantissa + 32) << exponent) * 4
                                                : mantissa * 8;
    return (code & 0x80 ? magnitude : -magnitude) / 32768.0;
}

static double get_sample(const WavReader *reader, int frame, int channel) {
    int size = reader->sample_bytes;
    uint64_t bits =
        read_number(reader->buffer + (frame * reader->channel_count + channel) * size, size);
    if (reader->encoding == ENCODING_PCM) {
        return size == 1 ? bits / 128.0 - 1 : (int32_t)(bits << (32 - 8 * size)) / 2147483648.0;
    }
    if (reader->encoding != ENCODING_FLOAT) return expand_code((int)bits, reader->encoding);
    union {
        uint64_t bits;
        double value;
    } wide = {bits};
    union {
        uint32_t bits;
        float value;
    } narrow = {(uint32_t)bits};
    double sample = size == 8 ? wide.value : narrow.value;
    if (!isfinite(sample)) exit_with_error(reader->path, "a sample is NaN or infinite");
    return sample;
}

/* Returns -1 if `channel` would cancel the first channel in their mean, and otherwise 1. */
static int update_polarity(WavReader *reader, int channel, int frame_count) {
    for (int frame = 0; frame < frame_count; frame++) {
        double sample = get_sample(reader, frame, channel);
        reader->energies[channel] += sample * sample;
        reader->products[channel] += sample * get_sample(reader, frame, 0);
    }
    double scale = sqrt(reader->energies[0] * reader->energies[channel]);
    return reader->products[channel] < ANTI_PHASE_CORRELATION * scale ? -1 : 1;
}

int read_wav_samples(WavReader *reader, float *samples) {
    int channel_count = reader->channel_count;
    size_t frame_bytes = (size_t)(channel_count * reader->sample_bytes);
    size_t size = WAV_CHUNK_FRAMES * frame_bytes;
    if (size > reader->remaining_bytes) size = (size_t)reader->remaining_bytes;
    size_t read_size = read_bytes(reader, reader->buffer, size);
    if (reader->remaining_bytes != UINT64_MAX) {
        reader->remaining_bytes = read_size < size ? 0 : reader->remaining_bytes - size;
        if (read_size < size) {
            fprintf(stderr, "%s: %s: warning: the file is shorter than its header states\n",
                    PROGRAM_NAME, reader->path);
        }
    }
    int frame_count = (int)(read_size / frame_bytes);
    memset(samples, 0, (size_t)frame_count * sizeof *samples);
    for (int channel = 0; channel < channel_count; channel++) {
        int polarity = channel_count > 1 ? update_polarity(reader, channel, frame_count) : 1;
        double gain = (double)polarity / channel_count;
        for (int frame = 0; frame < frame_count; frame++) {
            samples[frame] += (float)(gain * get_sample(reader, frame, channel));
        }
    }
    return frame_count;
}

void close_wav(WavReader *reader) {
    fclose(reader->file);
    free(reader->buffer);
}

void write_wav_header(int sample_rate, int64_t sample_count) {
    uint8_t header[HEADER_BYTES];
    uint64_t data_bytes = 2 * (uint64_t)sample_count;
    /* Readers take the maximum size to mean that the samples continue to the end of the file. */
    int is_too_long = data_bytes > UINT32_MAX - HEADER_BYTES;
    memcpy(header, "RIFF", 4);
    write_number(header + 4, is_too_long ? UINT32_MAX : data_bytes + HEADER_BYTES - 8, 4);
    memcpy(header + 8, "WAVEfmt ", 8);
    write_number(header + 16, MIN_FORMAT_BYTES, 4);
    write_number(header + 20, ENCODING_PCM, 2);
    write_number(header + 22, 1, 2); /* channel count */
    write_number(header + 24, (uint64_t)sample_rate, 4);
    write_number(header + 28, 2 * (uint64_t)sample_rate, 4); /* bytes per second */
    write_number(header + 32, 2, 2);                         /* bytes per frame */
    write_number(header + 34, 16, 2);                        /* bits per sample */
    memcpy(header + 36, "data", 4);
    write_number(header + 40, is_too_long ? UINT32_MAX : data_bytes, 4);
    write_output(header, sizeof header);
}

void write_wav_samples(const float *samples, int count) {
    uint8_t bytes[2 * WAV_CHUNK_FRAMES];
    for (int index = 0; index < count; index++) {
        /* The offset makes the value positive, so that the conversion rounds it to the nearest. */
        double value = 32768.0 * samples[index] + 32768.5;
        int code = value > 65535 ? 65535 : value > 0 ? (int)value : 0;
        write_number(bytes + 2 * index, (uint64_t)(code - 32768), 2);
    }
    write_output(bytes, 2 * (size_t)count);
}
