// The handler for programs that run on a CUDA card.
//
// The host cannot read the card's memory. So each call is a *crossing*: the handler copies down
// those bytes of the operands that it needs, serves the call in host memory as it would for the
// CPU, and queues the copies of the results. It waits for the stream before it reads, and never
// for its uploads.
//
//   handler.c   takes the calls from XLA.
//   driver.c    loads NVIDIA's driver, and puts its errors into words.
//   staging.c   keeps each card's pinned memory.
//   crossing.c  lays a call out in host memory, and queues its copies.
//   changes.c   serves hand-overs and updates.
//   fetch.c     serves reads.
//   ahead.c     fetches a drawn batch in the background.

#pragma once
#include "../jaxbuf.h"
#include "driver.h"

// driver.c

#define AS_FIELD(name, suffix, parameters) CUresult(*name) parameters;
typedef struct {
  DRIVER_FUNCTIONS(AS_FIELD)
} Driver;

extern Driver driver;
extern atomic_int has_driver;

// The first thing that went wrong in some work. The text is empty until then.
typedef struct {
  char text[4096];
} Failure;

static inline int has_failed(const Failure *failure) { return failure->text[0]; }
int fail(Failure *failure, const char *text);
int succeeded(Failure *failure, const char *function, CUresult result);

// Calls the driver unless there has been a failure. Returns whether there is still none.
#define DRIVE(failure, function, ...) \
  (has_failed(failure) ? 0 : succeeded(failure, #function, driver.function(__VA_ARGS__)))

// staging.c

typedef struct Staging Staging;
typedef struct Crossing Crossing;

// Host memory for one crossing at a time.
struct Staging {
  Staging *next;
  int64_t bytes;
  char *host;
  CUdeviceptr twin;  // As much memory on the card, once a draw has needed it.
  CUevent last_use;  // It is NULL if the memory is not pinned, and serves only one crossing.
  int is_taken;
};

// How many draws that have not been read a card keeps: of one store, and of all together.
enum { MOST_AHEAD_PER_STORE = 4, MOST_AHEAD = 64 };

typedef struct Card {
  struct Card *next;
  CUcontext context;
  pthread_mutex_t lock;  // It guards all that follows.
  Staging *stagings;
  int64_t pinned_bytes;
  int may_pin_more;
  // For ahead.c.
  CUstream side_stream;
  int has_thread, ahead_count;
  Crossing *ahead[MOST_AHEAD];  // The draws that have not been read, oldest first.
  pthread_cond_t progress;
} Card;

extern _Atomic int64_t most_pinned_bytes;  // For each card.

Card *card_of(CUcontext context);
int has_several_cards(void);
Staging *take_staging(Card *card, int64_t bytes, CUstream stream, Failure *failure);
void give_back(Card *card, Staging *staging, CUstream stream, Failure *failure);

// crossing.c

// What card.py says about a call's buffers. In each, the lanes follow each other.
typedef struct {
  int64_t lanes, streams, block_rows;
  int64_t device_rows;  // How many rows of each stream the card has, or a hand-over's columns have.
  int64_t operands, buffers;
  struct {
    int64_t host, card;
  } lane_bytes[];
} Layout;

enum { WAITING, FETCHING, FETCHED, DECLINED };

// It has its own copies of the descriptions, since that of a draw outlives its program.
struct Crossing {
  Card *card;
  CUstream stream;
  Staging *staging;
  Call *call;
  Layout *layout;
  void **host;           // Where each buffer is in the staging.
  CUdeviceptr *on_card;  // And where it is on the card.
  int64_t *offsets;      // As in a Request.
  Failure failure;
  // For a read.
  int64_t *row_names;  // [lanes, rows]
  int64_t *packed;     // [lanes, reads]: how many rows each result holds.
  int stage;           // How far a draw has come. The card's lock guards it.
};

static inline void *lane_on_host(const Crossing *crossing, int64_t lane, int64_t buffer) {
  return (char *)crossing->host[buffer] + lane * crossing->layout->lane_bytes[buffer].host;
}

static inline CUdeviceptr lane_on_card(const Crossing *crossing, int64_t lane, int64_t buffer) {
  return crossing->on_card[buffer] + lane * crossing->layout->lane_bytes[buffer].card;
}

// Returns the name of a lane's store, once its handle has been downloaded.
static inline uint64_t store_name(const Crossing *crossing, int64_t lane) {
  return name_in(lane_on_host(crossing, lane, HANDLE));
}

static inline size_t size_of_call(const Call *call) {
  return sizeof *call + call->reads * sizeof *call->read;
}

static inline size_t size_of_layout(const Layout *layout) {
  return sizeof *layout + layout->buffers * sizeof *layout->lane_bytes;
}

int64_t staged_bytes(const Layout *layout);
Crossing *begin_crossing(Card *card, CUstream stream, const Call *call, const Layout *layout,
                         Failure *failure);
void end_crossing(Crossing *crossing, Failure *failure);
void download(Crossing *crossing, int64_t first_buffer, int64_t end_buffer);
int wait_for_downloads(Crossing *crossing);
void upload(Crossing *crossing, int64_t first_buffer, int64_t end_buffer);
Request request_for(const Crossing *crossing, const Call *call);
int serve_on_host(Crossing *crossing, const Call *call);

// changes.c

void cross_hand_over(Crossing *crossing);
void cross_update(Crossing *crossing);

// fetch.c

int download_wanted_rows(Crossing *crossing);
int64_t far_rows(const Crossing *crossing);
int64_t shared_rows(const Crossing *read, const Crossing *drawn);
int64_t pack_rows(Crossing *crossing, const Crossing *drawn, Call *trimmed);
void upload_rows(Crossing *crossing, const Crossing *drawn);
void cross_read(Crossing *crossing);

// ahead.c

int may_fetch_ahead(const Layout *layout);
void fetch_ahead(Crossing *crossing, Failure *failure);
Crossing *take_drawn(Crossing *read);
