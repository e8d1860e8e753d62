/* WAV input and output for the examples. Errors exit, as in files.h. */
#ifndef WAV_H
#define WAV_H

#include <stdint.h>
#include <stdio.h>

enum { WAV_CHUNK_FRAMES = 4096, WAV_MAX_CHANNELS = 64 };

typedef struct {
    FILE *file;
    const char *path;
    int sample_rate, channel_count, encoding, sample_bytes;
    uint64_t remaining_bytes; /* UINT64_MAX if the header gives no length */
    uint8_t *buffer;
    /* Sums over the file so far, of each channel's square and its product with the first. */
    double energies[WAV_MAX_CHANNELS], products[WAV_MAX_CHANNELS];
} WavReader;

/* Opens a RIFF or RF64 file of 8 to 32-bit integers, floats, A-law or mu-law. */
void open_wav(WavReader *reader, const char *path);

/* Stores up to WAV_CHUNK_FRAMES mono samples, and returns their number, which is 0 at the end. */
int read_wav_samples(WavReader *reader, float *samples);

void close_wav(WavReader *reader);

/* These write mono 16-bit audio with write_output. `count` is at most WAV_CHUNK_FRAMES. */
void write_wav_header(int sample_rate, int64_t sample_count);
void write_wav_samples(const float *samples, int count);

#endif
