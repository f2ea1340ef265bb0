// Decodes compressed rows. docs/reference/format.md specifies both encodings.
//
// A bundle's bytes may be damaged in any way. Zstandard checks its own frame and the checksum of
// its content. The code here checks that the content has exactly the size that it must have, before
// it reads any of it.

#include "jaxbuf.h"

#include <stdlib.h>

enum { WORDS_PER_MASK = 64, BYTES_PER_MASK = 8 * WORDS_PER_MASK };

// The functions of a Zstandard library that Python has found.
typedef struct {
  void *(*create_context)(void);
  size_t (*free_context)(void *context);
  size_t (*use_prefix)(void *context, const void *prefix, size_t size);
  size_t (*decompress)(void *context, void *out, size_t capacity, const void *frame, size_t size);
} Zstandard;

static Zstandard zstd;
static pthread_key_t own_context;  // Making a context takes longer than decoding a bundle.

static void free_context(void *context) { zstd.free_context(context); }

EXPORT void jaxbuf_use_zstandard(const Zstandard *functions) {
  if (!zstd.decompress && !pthread_key_create(&own_context, free_context)) zstd = *functions;
}

// Decompresses a bundle into at most `capacity` bytes. Returns how many it has got, or -1.
static int64_t decompress(const Part *part, int64_t bundle, char *out, size_t capacity) {
  if (!zstd.decompress) return -1;
  void *context = pthread_getspecific(own_context);
  if (!context && (context = zstd.create_context())) pthread_setspecific(own_context, context);
  if (!context) return -1;
  const int has_dictionary = part->form == ZSTANDARD && part->reference_bytes >= 8;
  zstd.use_prefix(context, part->reference, has_dictionary ? part->reference_bytes : 0);
  const uint32_t begin = part->offsets[bundle + 1], end = part->offsets[bundle + 2];
  const size_t size = zstd.decompress(context, out, capacity, part->data + begin, end - begin);
  return size <= capacity ? (int64_t)size : -1;  // An error's code is a huge size.
}

static int reserve(OpenBundle *open, int64_t bytes) {
  if (open->capacity < bytes) {
    free(open->content);
    open->content = malloc(bytes);
    open->capacity = open->content ? bytes : 0;
  }
  return open->content != NULL;
}

static int64_t masks_per_row(int64_t row_bytes) {
  return (row_bytes + BYTES_PER_MASK - 1) / BYTES_PER_MASK;
}

static int open_plain(OpenBundle *open, const Part *part, int64_t bundle, int64_t bytes) {
  return reserve(open, bytes) && decompress(part, bundle, open->content, bytes) == bytes;
}

static int open_deltas(OpenBundle *open, const Part *part, int64_t bundle, int64_t rows,
                       int64_t row_bytes) {
  const int64_t masks = masks_per_row(row_bytes);
  const int64_t padded_row = masks * BYTES_PER_MASK;
  const int64_t most = rows * (8 * masks + padded_row);
  if (!reserve(open, most + padded_row)) return 0;
  const int64_t size = decompress(part, bundle, open->content, most);
  if (size < 8 * rows * masks) return 0;

  const uint64_t *mask = (const uint64_t *)open->content;
  int64_t words = rows * masks;
  for (int64_t row = 0; row < rows; row++) {
    open->first_word[row] = words;
    for (int64_t i = 0; i < masks; i++) words += __builtin_popcountll(*mask++);
  }
  if (8 * words != size) return 0;
  open->current = (uint64_t *)(open->content + most);
  memcpy(open->current, part->reference, row_bytes);
  open->row = -1;
  return 1;
}

// Turns the row before `row` into `row`. Since a delta is an XOR, it also turns it back.
static void apply_delta(OpenBundle *open, int64_t row, int64_t masks) {
  const uint64_t *mask = (const uint64_t *)open->content + row * masks;
  const uint64_t *word = (const uint64_t *)open->content + open->first_word[row];
  uint64_t *target = open->current;
  for (int64_t i = 0; i < masks; i++, target += WORDS_PER_MASK)
    for (uint64_t bits = mask[i]; bits; bits &= bits - 1) target[__builtin_ctzll(bits)] ^= *word++;
}

static int holds(const OpenBundle *open, const Part *part, int64_t bundle) {
  return open->part == part && open->bundle == bundle;
}

// Returns the bytes of a row, which stay valid until the next call. Returns NULL if the bundle is
// damaged, or if there is no memory or no Zstandard.
const char *decode_row(Decoder *decoder, const Part *part, int64_t row_bytes, int64_t row) {
  if (row >= part->rows) return NULL;
  const int64_t bundle = row / part->bundle_rows;
  const int64_t first = bundle * part->bundle_rows;
  if (!holds(&decoder->open[decoder->newest], part, bundle)) decoder->newest ^= 1;
  OpenBundle *open = &decoder->open[decoder->newest];
  if (!holds(open, part, bundle)) {
    const int64_t rows = smaller(part->bundle_rows, part->rows - first);
    const int opened = part->form == DELTAS ? open_deltas(open, part, bundle, rows, row_bytes)
                                            : open_plain(open, part, bundle, rows * row_bytes);
    open->part = opened ? part : NULL;
    open->bundle = bundle;
    if (!opened) return NULL;
  }
  if (part->form == ZSTANDARD) return open->content + (row - first) * row_bytes;
  while (open->row < row - first) apply_delta(open, ++open->row, masks_per_row(row_bytes));
  while (open->row > row - first) apply_delta(open, open->row--, masks_per_row(row_bytes));
  return (const char *)open->current;
}

void free_decoder(Decoder *decoder) {
  free(decoder->open[0].content);
  free(decoder->open[1].content);
}
