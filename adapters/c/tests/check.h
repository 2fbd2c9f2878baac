// What the test programs share. Most take the address to listen on as their first argument.
#define _POSIX_C_SOURCE 200809L
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tidegate.h>
#include <unistd.h>

#define CHECK(condition)                                                                                     \
  ((condition) ? (void)0                                                                                     \
               : (fprintf(stderr, "%s:%d: %s (last error: %s)\n", __FILE__, __LINE__, #condition,            \
                          tidegate_error_message()),                                                         \
                  exit(1)))
#define OK(call) CHECK((call) == TIDEGATE_OK)
#define REFUSED(call, words)                                                                                 \
  CHECK((call) == TIDEGATE_INVALID_ARGUMENT && strstr(tidegate_error_message(), words))
#define OPTIONS(...) ((const char *[]){__VA_ARGS__, NULL})

static inline tidegate_node *listening(const char *address) {
  char listen[200];
  snprintf(listen, sizeof listen, "listen=%s", address);
  tidegate_node *node;
  OK(tidegate_node_start(OPTIONS(listen), &node));
  return node;
}

// A partition on one node, and a gate for its first subpartition on another.
typedef struct {
  tidegate_node *producer, *consumer;
  tidegate_partition *out;
  tidegate_gate *gate;
} pair;

static inline pair open_pair(const char *address, tidegate_options options) {
  pair p = {.producer = listening(address)};
  OK(tidegate_node_start(NULL, &p.consumer));
  OK(tidegate_partition_open(p.producer, "p", options, &p.out));
  tidegate_channel channel = {.address = tidegate_node_address(p.producer, 0), .partition = "p"};
  OK(tidegate_gate_open(p.consumer, &channel, 1, NULL, &p.gate));
  return p;
}

// The nodes go first, which must do no harm.
static inline void free_pair(pair p) {
  tidegate_node_free(p.consumer);
  tidegate_node_free(p.producer);
  tidegate_partition_free(p.out);
  tidegate_gate_free(p.gate);
}

static inline const tidegate_item *next(tidegate_gate *gate) {
  const tidegate_item *item;
  OK(tidegate_gate_read(gate, TIDEGATE_FOREVER, &item));
  return item;
}

static inline bool says(const void *data, size_t size, const char *text) {
  return size == strlen(text) && memcmp(data, text, size) == 0;
}

// Flushes, and checks that exactly one record arrives.
static inline const tidegate_record *arrives(pair p, const char *text) {
  OK(tidegate_flush(p.out));
  const tidegate_item *item = next(p.gate);
  CHECK(item->count == 1 && item->channel == 0 && item->event.kind == TIDEGATE_RECORDS);
  CHECK(says(item->records->data, item->records->size, text));
  return item->records;
}
