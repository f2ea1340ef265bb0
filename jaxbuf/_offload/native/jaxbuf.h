// The native library copies a batch's rows out of a store's chunks, with no Python involved.
//
//   tables.c   knows the address of every block, and finds rows.
//   pages.c    asks the kernel for rows that are not in the page cache.
//   gather.c   copies rows into a batch.
//   join.c     copies blocks from the device's columns into a chunk.
//   handler.c  takes the calls from XLA, and passes those that C cannot serve on to Python.
//
// Python owns the chunks. Its AddressTable (tables.py) holds a reference to every array that a
// Table here points into, and drops the reference only after it has taken the addresses out. A
// reader holds the Table's lock while it copies, so once jaxbuf_point or jaxbuf_close has returned,
// nothing uses the addresses that the call replaced.

#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

// The description of a call, which library.py writes as an array of int64.

enum { PYTHON, GATHER, PREFETCH };

typedef struct {
  int64_t begin, count;   // Which of the call's rows it reads.
  int64_t offset, width;  // The leaf's bytes within a row of a block.
  int64_t column, column_width, column_offset;  // The same in the device's ring; or -1 for none.
} LeafRead;

typedef struct {
  int64_t function;  // The key of the Python function.
  int64_t kind, group, rows, columns, reads;
  LeafRead read[];
} Call;

// A call's buffers are the store's handle, the arrays of `WantedRows` in requests.py, the columns
// of the device's ring, and one result for each read.
enum { HANDLE, ROWS, HEAD, FRESH, HANDED, COLUMNS };

// tables.c

typedef struct {
  const char *address;  // NULL if the block is absent, or its file is not mapped yet.
  uint32_t number;
} Cell;

// What recent batches have shown about the page cache.
typedef struct {
  int wary;           // How many more batches to treat as being on the disk.
  int fetched;        // Whether rows were fetched ahead since the last batch.
  double next_probe;  // Until this time, rows are trusted to be cached.
} CacheGuess;

// The blocks of one group of leaves in one store.
typedef struct Table {
  struct Table *next;
  pthread_mutex_t lock;
  uint64_t name;
  int64_t group, streams, cells, block_rows, device_rows, row_bytes, has_files;
  Cell *cell;  // [streams, cells]. NULL in a closed table, which waits to be used again.
  CacheGuess cache;
} Table;

// Where a call's rows are. A row that is in neither place is masked.
typedef struct {
  const char **in_block;  // Each row's address in a block, or NULL.
  intptr_t *in_ring;      // Each row's position in the device's ring, or -1.
} Places;

Table *lock_table(const Call *call, void *const *buffers);
void unlock_table(Table *table);
Places allocate_places(const Call *call);
void free_places(Places places);
int64_t locate(const Table *table, const Call *call, void *const *buffers, Places places);
void close_all_tables(void);
void forget_all_tables(void);

// pages.c

long disk_reads(void);
void request_if_cold(Table *table, const Call *call, const char **rows);
void note_disk_reads(Table *table, long before);
EXPORT int jaxbuf_prefetch(const Call *call, void *const *buffers, int fetch);

// gather.c

EXPORT int jaxbuf_gather(const Call *call, void *const *buffers);

// handler.c

extern uintptr_t page_size;
extern long cores;
