// The native library moves rows into and out of a store's chunks, with no Python involved.
//
//   handler.c  takes the calls of a program on the CPU.
//   cuda/      takes those of a program on a CUDA card. Its card.h lists its files.
//   serve.c    serves a call in C, or passes it on to Python.
//   stores.c   finds a store by its name, and rows in its index.
//   gather.c   copies rows into a batch.
//   decode.c   decodes compressed rows.
//   stack.c    interleaves the frames of a stack.
//   receive.c  copies blocks from the device's ring into a chunk, and drops old ones.
//   update.c   writes new values of writable leaves.
//   pages.c    asks the kernel for rows that are not in the page cache.
//   pool.c     shares large jobs among threads.
//
// Python owns all the memory of a store, and structs.py declares the same structs as this file.
// One lock guards a store for both languages. Python keeps a pointer valid for as long as a struct
// has it, and changes it only under that lock. A function that takes a Store needs the lock.

#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

// Is memcpy, without the cost of a call for the sizes that a vector has.
static inline __attribute__((always_inline)) void copy_bytes(char *to, const char *from,
                                                             int64_t size) {
  if (size < 16 || size > 128) {
    memcpy(to, from, size);
    return;
  }
  for (int64_t at = 0; at < size - 16; at += 16) {
    memcpy(to + at, from + at, 16);
    __asm__ volatile("");  // Or the compiler would turn the loop back into a call.
  }
  memcpy(to + size - 16, from + size - 16, 16);
}

// A store.

typedef struct {
  int64_t chunk;     // The chunk's number, or -1 if the cell is empty.
  int32_t number;    // The block's number in its stream.
  int32_t position;  // The block's place in the chunk.
} Cell;

enum { UNMAPPED, PLAIN, ZSTANDARD, DELTAS };

// One group's share of a chunk.
typedef struct {
  int64_t form;
  char *data;
  // For compressed rows. Python has checked that the offsets ascend, and lie within `data`.
  const uint32_t *offsets;  // Bundle k lies between offsets k + 1 and k + 2.
  const char *reference;    // The dictionary, or the background of the deltas.
  int64_t reference_bytes, rows, bundle_rows;
  // An update changes `data` if that is in memory, and else the file at `path` if there is one.
  int64_t in_memory;
  const char *path;
  uint64_t device, inode;
  int64_t file_bytes, header_bytes;
} Part;

typedef struct {
  int64_t number, filled, live, pins;
  int64_t *cells;  // The cell that each block was stored under.
  Part *parts;     // One for each group.
} Chunk;

enum { RAW, COMPRESSED, WRITABLE };

typedef struct {
  int64_t row_bytes, kind;
} Group;

typedef struct {
  uint32_t version;
  int64_t changes_since_update;
  int64_t half_updated;  // Whether an update has failed part way, and Python has yet to finish it.
} History;

// What recent batches have shown about the page cache.
typedef struct {
  int64_t wary;       // How many more batches to treat as being on the disk.
  int64_t fetched;    // Whether rows were fetched ahead since the last batch.
  double next_probe;  // Until this time, rows are trusted to be cached.
} CacheGuess;

typedef struct {
  uint64_t name;
  int64_t streams, cells, block_rows, device_rows, chunk_blocks, has_files, group_count;
  const Group *groups;
  History *history;
  Cell *index;           // [streams, cells]
  int32_t *next, *held;  // Per stream: its next block's number, and how many blocks are stored.
  Chunk **slots;         // A chunk is in the slot of its number modulo `slot_count`.
  int64_t slot_count;
  int64_t filling;  // The number of the chunk that takes the next block, or -1.
  CacheGuess cache;
} Store;

// The description of a call, which library.py writes as an array of int64.

enum { PYTHON, GATHER, PREFETCH, RECEIVE, UPDATE };

// `LeafRead` in requests.py explains the fields.
typedef struct {
  int64_t group, begin, rows, offset, width, column, column_width, column_offset, frames, piece;
} LeafRead;

typedef struct {
  int64_t function;  // The key of the Python function.
  int64_t kind, rows, columns, reads;
  LeafRead read[];  // In the order of their groups.
} Call;

// A call's buffers are its operands and then its results. The first is always the store's handle.
// In most calls the arrays of `WantedRows` in requests.py follow, and then some columns.
enum { HANDLE, ROWS, HEAD, FRESH, HANDED, COLUMNS };
// In a hand-over, the three counts of each stream follow, and then the columns.
enum { COUNTS = 1, GIVEN_COLUMNS };
enum { GIVES, KEEPS, BEGINS };
// A handle's words.
enum { NAME_HIGH, NAME_LOW, VERSION, HANDLE_WORDS };

// serve.c

// One call from XLA, for all the lanes of the caller's vmaps.
typedef struct {
  const Call *call;
  void **buffers;
  int64_t buffer_count, operands, lanes;
  const int64_t *offsets;  // [lanes, buffer_count]: where each lane's part of each buffer begins.
  int64_t served;          // How many lanes C has served.
  char message[4096];
} Request;

const char *serve(Request *request);
int serve_without_python(Request *request);

// stores.c

typedef struct Entry Entry;

// Where a row is. Without a chunk, `row` is its position in the device's ring, or -1 if masked.
typedef struct {
  const Chunk *chunk;
  int64_t row;
} Place;

typedef struct {
  char *begin, *end;
} Span;

// Returns the bytes of a row, or of the bundle that holds it. The part must not be unmapped.
static inline Span bytes_of(const Part *part, int64_t row_bytes, int64_t row) {
  if (part->form == PLAIN)
    return (Span){part->data + row * row_bytes, part->data + (row + 1) * row_bytes};
  const uint32_t *offset = part->offsets + 1 + row / part->bundle_rows;
  return (Span){part->data + offset[0], part->data + offset[1]};
}

static inline uint64_t name_in(const uint32_t *handle) {
  return (uint64_t)handle[NAME_HIGH] << 32 | handle[NAME_LOW];
}

static inline int is_blank(uint64_t name) { return !(name >> 63); }

// Returns the chunk with a number, or NULL.
static inline Chunk *chunk_at(const Store *store, int64_t number) {
  Chunk *chunk = store->slots[number & (store->slot_count - 1)];
  return chunk && chunk->number == number ? chunk : NULL;
}

static inline Cell *cell_of(const Store *store, int64_t stream, uint32_t number) {
  return &store->index[stream * store->cells + (number & (store->cells - 1))];
}

int is_open(uint64_t name);
Store *lock_store(uint64_t name, Entry **entry);
EXPORT void jaxbuf_unlock(Entry *entry);
void forget_all_stores(void);
int reads_fit(const Store *store, const Call *call);
Place *locate(const Store *store, const Call *call, void *const *buffers, int also_recent);
void advance(Store *store, int updates, uint32_t *next_handle);

// pool.c

typedef struct Job {
  void (*work)(struct Job *);  // Each thread runs it once. It takes tasks until none is left.
  int64_t tasks;
  _Atomic int64_t taken;
  atomic_int failed;
} Job;

// Returns the number of a task that no thread has begun, or -1.
static inline int64_t take_task(Job *job) {
  const int64_t task = atomic_fetch_add(&job->taken, 1);
  return task < job->tasks ? task : -1;
}

// Threads that belong to someone else. `run` has one of them call a function, now or later.
typedef struct Lender {
  void (*run)(struct Lender *lender, void (*function)(void *unused));
} Lender;

void borrow_from(Lender *threads);
int start_thread(void *(*function)(void *), void *argument);
void size_pool(int cpus);
void forget_pool(void);
int run_job(Job *job, int64_t bytes, int64_t most_tasks);

// decode.c

enum { MOST_DELTA_ROWS = 64 };

typedef struct {
  const Part *part;
  int64_t bundle, capacity;
  char *content;  // What Zstandard gave.
  // For deltas.
  uint64_t *current;                   // One decoded row, after the content in the same memory.
  int64_t row;                         // Which row of the bundle that is. The background is -1.
  int64_t first_word[MOST_DELTA_ROWS];  // Where in the content each row's changed words begin.
} OpenBundle;

// One thread's last two bundles, since the frames of a stack often lie in two.
typedef struct {
  OpenBundle open[2];
  int newest;
} Decoder;

const char *decode_row(Decoder *decoder, const Part *part, int64_t row_bytes, int64_t row);
void free_decoder(Decoder *decoder);

// stack.c

void interleave(char *out, const char *frames, int64_t count, int64_t width, int64_t piece);

// pages.c

long disk_reads(void);
void request_if_cold(Store *store, const Call *call, const Place *places);
void note_disk_reads(Store *store, long before);
int seems_cached(Store *store, const Call *call, void *const *buffers);
EXPORT void jaxbuf_fetch(const Call *call, void *const *buffers);

// Each of these returns 1 if it has served the call, and 0 if Python must.

EXPORT int jaxbuf_gather(Store *store, const Call *call, void *const *buffers);
EXPORT int jaxbuf_update(Store *store, const Call *call, void *const *buffers);
int receive(Store *store, const Call *call, void *const *buffers);
