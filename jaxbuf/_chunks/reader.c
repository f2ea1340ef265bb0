// The native reader: copies a batch's rows out of a store's chunks, with no Python involved.
//
// Python owns the chunks. For each group of leaves it keeps a Table here up to date with the
// address of every block, and it takes an address out before the memory behind it goes. A reader
// holds the table's lock while it copies, so once jaxbuf_point or jaxbuf_close returns, nothing
// uses the addresses that it replaced. Whatever cannot be done here, such as mapping a file or
// explaining why a block is gone, is left to a Python function that gets the same operands.

#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "xla/ffi/api/c_api.h"

// The description of a call, which native.py writes as an array of int64.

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

// A call's buffers: the store's handle; the arrays of `WantedRows` in reading.py; the columns of
// the device's ring; and one result for each read.
enum { HANDLE, ROWS, HEAD, FRESH, HANDED, COLUMNS };

// Tables

typedef struct {
  const char *address;  // NULL if the block is absent, or its file is not mapped yet.
  uint32_t number;
} Cell;

typedef struct Table {
  struct Table *next;
  pthread_mutex_t lock;
  uint64_t name;
  int64_t group, streams, cells, block_rows, device_rows, row_bytes, files;
  Cell *cell;  // [streams, cells]. NULL in a closed table, which waits to be used again.
  int wary;    // How many more batches to treat as being on the disk.
  int fetched;  // Whether rows were fetched ahead since the last batch.
  double next_probe;
} Table;

enum { BUCKETS = 256 };
static Table *buckets[BUCKETS];  // Tables are never freed, so a reader may wait for any one's lock.
static pthread_mutex_t buckets_lock = PTHREAD_MUTEX_INITIALIZER;

// Returns the open table of a store's group, locked, or NULL.
static Table *acquire(uint64_t name, int64_t group) {
  pthread_mutex_lock(&buckets_lock);
  Table *table = buckets[name % BUCKETS];
  while (table && !(table->cell && table->name == name && table->group == group))
    table = table->next;
  pthread_mutex_unlock(&buckets_lock);
  if (!table) return NULL;
  pthread_mutex_lock(&table->lock);
  if (table->cell && table->name == name && table->group == group) return table;
  pthread_mutex_unlock(&table->lock);
  return NULL;
}

// Returns 0 if there is no memory for the table. `cells` is a power of two.
int jaxbuf_open(uint64_t name, int64_t group, int64_t streams, int64_t cells, int64_t block_rows,
                int64_t device_rows, int64_t row_bytes, int64_t files) {
  pthread_mutex_lock(&buckets_lock);
  Table *table = buckets[name % BUCKETS];
  while (table && table->cell) table = table->next;
  if (!table && (table = calloc(1, sizeof *table))) {
    pthread_mutex_init(&table->lock, NULL);
    table->next = buckets[name % BUCKETS], buckets[name % BUCKETS] = table;
  }
  Cell *cell = table ? calloc(streams * cells, sizeof *cell) : NULL;
  if (cell) {
    pthread_mutex_lock(&table->lock);
    table->name = name, table->group = group, table->streams = streams, table->cells = cells;
    table->block_rows = block_rows, table->device_rows = device_rows;
    table->row_bytes = row_bytes, table->files = files;
    table->cell = cell, table->wary = table->fetched = 0, table->next_probe = 0;
    pthread_mutex_unlock(&table->lock);
  }
  pthread_mutex_unlock(&buckets_lock);
  return cell != NULL;
}

static void close_table(Table *table) {  // Needs buckets_lock.
  pthread_mutex_lock(&table->lock);
  free(table->cell), table->cell = NULL;
  pthread_mutex_unlock(&table->lock);
}

void jaxbuf_close(uint64_t name) {
  pthread_mutex_lock(&buckets_lock);
  for (Table *table = buckets[name % BUCKETS]; table; table = table->next)
    if (table->name == name) close_table(table);
  pthread_mutex_unlock(&buckets_lock);
}

// `blocks` is [3, count]: cells, block numbers, and positions in the chunk that begins at `base`.
// A `base` of NULL takes the blocks out.
void jaxbuf_point(uint64_t name, int64_t group, const int64_t *blocks, int64_t count,
                  const char *base) {
  Table *table = acquire(name, group);
  if (!table) return;
  for (int64_t i = 0; i < count; i++) {
    int64_t cell = blocks[i], at = blocks[2 * count + i] * table->block_rows * table->row_bytes;
    if (cell >= 0 && cell < table->streams * table->cells)
      table->cell[cell] = (Cell){base ? base + at : NULL, (uint32_t)blocks[count + i]};
  }
  pthread_mutex_unlock(&table->lock);
}

// Finding rows

static Table *table_of(const Call *call, void *const *buffers) {
  const uint32_t *handle = buffers[HANDLE];
  return acquire((uint64_t)handle[0] << 32 | handle[1], call->group);
}

// Sets each row's address in a block, or else NULL; and its place in the device's ring, or else -1.
// Returns how many rows should be in a block and are not.
static int64_t locate(const Table *table, const Call *call, void *const *buffers,
                      const char **rows, intptr_t *near) {
  const int32_t *streams = buffers[ROWS], *ages = streams + call->rows;
  const int32_t *head = buffers[HEAD], *fresh = buffers[FRESH], *handed = buffers[HANDED];
  const int64_t count = call->rows, ring = table->device_rows, cells = table->cells;
  const uint32_t block = table->block_rows;
  int64_t missing = 0;
  for (int64_t i = 0; i < count; i++) {
    int64_t stream = streams[i], age = ages[i];
    rows[i] = NULL, near[i] = -1;
    if (stream < 0 || stream >= table->streams) continue;
    if (age <= ring) {
      int64_t slot = head[stream] - age + (head[stream] < age ? ring : 0);
      if (slot >= 0 && slot < ring) near[i] = stream * ring + slot;
      continue;
    }
    uint32_t behind = age - fresh[stream] - 1, number = (uint32_t)handed[stream] - 1 - behind / block;
    Cell cell = table->cell[stream * cells + (number & (cells - 1))];
    if (cell.address && cell.number == number && age > fresh[stream])
      rows[i] = cell.address + (block - 1 - behind % block) * table->row_bytes;
    else
      missing++;
  }
  return missing;
}

// Rows that are not cached

enum { PROBES = 3, CAREFUL_PROBES = 16, WARY_BATCHES = 16 };
static const double TRUSTED_SECONDS = 0.01;
static uintptr_t page;
static long cores;

static char *page_of(const char *address) { return (char *)((uintptr_t)address & ~(page - 1)); }

// Returns a count that grows whenever this thread reads from a disk.
static long disk_reads(void) {
  struct rusage usage;
#ifdef RUSAGE_THREAD
  getrusage(RUSAGE_THREAD, &usage);
#else
  getrusage(RUSAGE_SELF, &usage);
#endif
  return usage.ru_majflt + usage.ru_inblock;
}

// Probes about `probes` of the rows, and returns whether any of them is not in the page cache.
static int any_absent(const char **rows, int64_t count, int probes) {
  for (int64_t i = 0; i < count; i += rows[i] ? count / probes + 1 : 1) {
    unsigned char cached = 1;
    if (rows[i]) mincore(page_of(rows[i]), 1, (void *)&cached);
    if (!(cached & 1)) return 1;
  }
  return 0;
}

// Returns whether the rows are likely to be on the disk, as a recent batch or a probed row was.
// Requesting a row takes a system call, which costs more than reading it from the page cache.
static int seem_cold(Table *table, const char **rows, int64_t count) {
  if (!table->files || table->wary) return table->wary;
  struct timespec clock;
  clock_gettime(CLOCK_MONOTONIC, &clock);
  double now = clock.tv_sec + 1e-9 * clock.tv_nsec;
  if (now < table->next_probe) return 0;
  if (any_absent(rows, count, PROBES)) return table->wary = 1;
  table->next_probe = now + TRUSTED_SECONDS;
  return 0;
}

// Advises the kernel of the rows' pages. Rows that follow each other, as in a slice, are one range.
static void advise(const char **rows, int64_t count, int64_t offset, int64_t width, int advice) {
  const char *begin = NULL, *end = NULL;
  for (int64_t i = 0; i < count; i++) {
    if (!rows[i]) continue;
    const char *from = rows[i] + offset;
    if (!begin || from < begin || page_of(from) > end) {
      if (begin) madvise((void *)begin, end - begin, advice);
      begin = page_of(from), end = from;
    }
    if (from + width > end) end = from + width;
  }
  if (begin) madvise((void *)begin, end - begin, advice);
}

// Asks the kernel for all that a call reads. Neighbouring leaves of the same rows go together.
static void request(const Call *call, const char **rows, int advice) {
  for (const LeafRead *read = call->read, *end = read + call->reads; read < end;) {
    const LeafRead *first = read++;
    int64_t width = first->width;
    while (read < end && read->begin == first->begin && read->offset == first->offset + width)
      width += read++->width;
    advise(rows + first->begin, first->count, first->offset, width, advice);
  }
}

// Copying

// Joins the rows of some columns side by side. Each of `columns` is an address and a width. The
// `count` blocks at the positions `source` of the columns go to `out`, one after the other.
void jaxbuf_join(char *out, const int64_t *source, int64_t count, int64_t block_rows,
                 const int64_t (*columns)[2], int64_t number) {
  for (int64_t block = 0; block < count; block++)
    for (int64_t row = source[block] * block_rows, end = row + block_rows; row < end; row++)
      for (int64_t i = 0; i < number; out += columns[i++][1]) {
        const char *from = (const char *)columns[i][0] + row * columns[i][1];
        columns[i][1] == 1 ? (void)(*out = *from) : (void)memcpy(out, from, columns[i][1]);
      }
}

enum { LINE = 64, SHORT_ROW = 256, MOST_WARMED = 2048, AHEAD = 4 };

// Waiting for memory is most of the time that short rows take, so the waits are made to overlap.
static void warm(const char **rows, int64_t count, int64_t width) {
  for (int64_t i = 0; i < count && i < MOST_WARMED && width <= SHORT_ROW; i++) {
    if (!rows[i]) continue;
    for (int64_t at = 0; at < width; at += LINE) __builtin_prefetch(rows[i] + at, 0, 2);
    __builtin_prefetch(rows[i] + width - 1, 0, 2);
    __asm__ volatile("");  // GCC drops a function that does nothing but prefetch.
  }
}

// Fills one result. A row that is neither in a block nor in a column is zeros.
static inline void copy(LeafRead read, int64_t width, const char **rows, const intptr_t *near,
                        const char *column, char *out) {
  for (int64_t i = read.begin, end = i + read.count; i < end; i++, out += width) {
    if (width > SHORT_ROW && i + AHEAD < end) __builtin_prefetch(rows[i + AHEAD]);
    if (rows[i])
      memcpy(out, rows[i] + read.offset, width);
    else if (column && near[i] >= 0)
      memcpy(out, column + near[i] * read.column_width + read.column_offset, width);
    else
      memset(out, 0, width);
  }
}

typedef struct {
  const Call *call;
  void *const *buffers;
  const char **rows;
  const intptr_t *near;
  int number, of;  // It fills this share of each result's rows.
} Share;

static void *copy_share(void *argument) {
  const Share *share = argument;
  const Call *call = share->call;
  for (int64_t i = 0; i < call->reads; i++) {
    LeafRead read = call->read[i];
    int64_t skipped = read.count * share->number / share->of;
    read.begin += skipped, read.count = read.count * (share->number + 1) / share->of - skipped;
    const char *column = read.column < 0 ? NULL : share->buffers[COLUMNS + read.column];
    char *out = (char *)share->buffers[COLUMNS + call->columns + i] + skipped * read.width;
    switch (read.width) {  // With a constant width, memcpy is one instruction.
      case 1: copy(read, 1, share->rows, share->near, column, out); break;
      case 4: copy(read, 4, share->rows, share->near, column, out); break;
      default: copy(read, read.width, share->rows, share->near, column, out);
    }
  }
  return NULL;
}

enum { MOST_THREADS = 8, BYTES_PER_THREAD = 1 << 22 };

// Fills all results. One core cannot use all of the memory's bandwidth, so a large batch gets more.
static void copy_all(const Call *call, void *const *buffers, const char **rows, intptr_t *near) {
  int64_t bytes = 0;
  for (int64_t i = 0; i < call->reads; i++) bytes += call->read[i].count * call->read[i].width;
  int count = 1;
  while (count < cores && count < MOST_THREADS && bytes / (count + 1) >= BYTES_PER_THREAD) count++;
  Share shares[MOST_THREADS];
  pthread_t threads[MOST_THREADS];
  int started[MOST_THREADS];
  for (int i = count - 1; i >= 0; i--) {
    shares[i] = (Share){call, buffers, rows, near, i, count};
    started[i] = i && !pthread_create(&threads[i], NULL, copy_share, &shares[i]);
    if (!started[i]) copy_share(&shares[i]);
  }
  for (int i = 1; i < count; i++)
    if (started[i]) pthread_join(threads[i], NULL);
}

// Fills the results and returns 1; or returns 0 if the store or one of the blocks is missing.
int jaxbuf_gather(const Call *call, void *const *buffers) {
  const char **rows = malloc(2 * call->rows * sizeof *rows + 1);
  Table *table = rows ? table_of(call, buffers) : NULL;
  intptr_t *near = table ? (intptr_t *)(rows + call->rows) : NULL;
  int found = table && !locate(table, call, buffers, rows, near);
  if (found) {
    warm(rows, call->rows, table->row_bytes);
    long before = table->files ? disk_reads() : 0;
    if (seem_cold(table, rows, call->rows)) {
      if (!table->fetched || any_absent(rows, call->rows, CAREFUL_PROBES))
        request(call, rows, MADV_WILLNEED);
      table->wary--, table->fetched = 0;
    }
    copy_all(call, buffers, rows, near);
    if (table->files && disk_reads() > before) table->wary = WARY_BATCHES;
  }
  if (table) pthread_mutex_unlock(&table->lock);
  free(rows);
  return found;
}

// Returns whether the rows seem to be in memory. With `fetch` it also brings them there, without
// the lock: advice on an address that has gone meanwhile does no harm.
int jaxbuf_prefetch(const Call *call, void *const *buffers, int fetch) {
  const char **rows = malloc(2 * call->rows * sizeof *rows + 1);
  Table *table = rows ? table_of(call, buffers) : NULL;
  int cached = 1;
  if (table) {
    cached = !locate(table, call, buffers, rows, (intptr_t *)(rows + call->rows)) &&
             !seem_cold(table, rows, call->rows);
    pthread_mutex_unlock(&table->lock);
  }
  if (table && fetch) {
    long before = disk_reads();
    request(call, rows, MADV_WILLNEED);
    if (disk_reads() > before && (table = table_of(call, buffers)))
      table->wary = WARY_BATCHES, table->fetched = 1, pthread_mutex_unlock(&table->lock);
#ifdef MADV_POPULATE_READ
    request(call, rows, MADV_POPULATE_READ);
#endif
  }
  free(rows);
  return cached;
}

// Calls from XLA

// Runs a Python function on a call's buffers. If that fails, it writes why into `message`.
typedef void Python(int64_t function, void *const *buffers, char *message, int64_t size);
static Python *python;
static uintptr_t main_thread;
static pthread_rwlock_t python_lock = PTHREAD_RWLOCK_INITIALIZER;

// A forked child has none of the stores, and none of the threads that may have held a lock.
static void after_fork(void) {
  memset(buckets, 0, sizeof buckets);
  pthread_mutex_init(&buckets_lock, NULL);
  pthread_rwlock_init(&python_lock, NULL);
}

void jaxbuf_start(Python *function, uintptr_t main) {
  python = function, main_thread = main, page = sysconf(_SC_PAGESIZE);
  cores = sysconf(_SC_NPROCESSORS_ONLN);
  pthread_atfork(NULL, NULL, after_fork);
}

// Python is about to end, and to free the chunks. A program that is still running must use neither.
void jaxbuf_stop(void) {
  pthread_rwlock_wrlock(&python_lock);
  python = NULL;
  pthread_rwlock_unlock(&python_lock);
  pthread_mutex_lock(&buckets_lock);
  for (int i = 0; i < BUCKETS; i++)
    for (Table *table = buckets[i]; table; table = table->next) close_table(table);
  pthread_mutex_unlock(&buckets_lock);
}

typedef struct {
  int64_t function;
  void *const *buffers;
  char message[4096];
} Job;

static void *run(void *argument) {
  Job *job = argument;
  pthread_rwlock_rdlock(&python_lock);
  if (python) python(job->function, job->buffers, job->message, sizeof job->message);
  pthread_rwlock_unlock(&python_lock);
  return NULL;
}

// Python raises KeyboardInterrupt on its main thread, at any line. XLA runs some programs there.
static void run_off_main_thread(Job *job) {
  pthread_t thread;
  if ((uintptr_t)pthread_self() == main_thread && !pthread_create(&thread, NULL, run, job))
    pthread_join(thread, NULL);
  else
    run(job);
}

XLA_FFI_Error *jaxbuf_handler(XLA_FFI_CallFrame *frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
    metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL,
                                                  XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return NULL;
  }
  // The attributes are the call, and for each lane of a vmap its offset into each buffer.
  const Call *call = ((XLA_FFI_Array *)frame->attrs.attrs[0])->data;
  const XLA_FFI_Array *offsets = frame->attrs.attrs[1];
  int64_t operands = frame->args.size, count = operands + frame->rets.size;
  void *buffers[count], *own[count];
  for (int64_t i = 0; i < count; i++) {
    XLA_FFI_Buffer *buffer = i < operands ? frame->args.args[i] : frame->rets.rets[i - operands];
    buffers[i] = buffer->data;
  }
  int served = call->kind != PYTHON;
  for (size_t at = 0; served && at < offsets->size; at += count) {
    const int64_t *offset = (const int64_t *)offsets->data + at;
    for (int64_t i = 0; i < count; i++) own[i] = (char *)buffers[i] + offset[i];
    served = call->kind == GATHER ? jaxbuf_gather(call, own) : jaxbuf_prefetch(call, own, 0);
    if (call->kind == PREFETCH) *(int32_t *)own[operands] = 0;
  }
  if (served) return NULL;

  Job job = {call->function, buffers, "The call did not reach Python, which is shutting down."};
  run_off_main_thread(&job);
  if (!job.message[0]) return NULL;
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, job.message,
                                     XLA_FFI_Error_Code_FAILED_PRECONDITION};
  return frame->api->XLA_FFI_Error_Create(&error);
}
