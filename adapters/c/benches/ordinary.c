// The C twin of benches/src/bin/ordinary: one channel over shared memory, one write call a record, and a
// size that is known only at run time. Word i of record s holds s + i, and the reader checks every word.
//
// Usage: ordinary SIZE --warmup SECONDS --seconds SECONDS. `benches/compare/run c` starts it.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <tidegate.h>
#include <time.h>
#include <unistd.h>

static size_t record_bytes;
static tidegate_node *producer;
static struct __attribute__((aligned(128))) {
  bool is_set;
} stop;

static void require(bool condition, const char *otherwise) {
  if (!condition) {
    fprintf(stderr, "%s\n", otherwise);
    exit(1);
  }
}

static inline tidegate_code check(tidegate_code code) {
  if (code < 0) {
    require(false, tidegate_error_message());
  }
  return code;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

// Keeps this thread, and those that it starts, on the allowed CPU of this rank.
static void pin(int rank) {
  cpu_set_t cpus;
  sched_getaffinity(getppid(), sizeof cpus, &cpus);
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    if (CPU_ISSET(cpu, &cpus) && rank-- != 0) {
      CPU_CLR(cpu, &cpus);
    }
  }
  require(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "the benchmark needs two CPUs");
}

static void *produce(void *written) {
  pin(0);
  tidegate_partition *out;
  check(tidegate_partition_open(producer, "p", NULL, &out));
  size_t size = record_bytes;
  uint64_t *words = malloc(size), number = 0;
  for (; !__atomic_load_n(&stop.is_set, __ATOMIC_RELAXED); number++) {
    for (size_t i = 0; i < size / 8; i++) {
      words[i] = number + i;
    }
    check(tidegate_write(out, 0, words, size, TIDEGATE_FOREVER));
  }
  free(words);
  *(uint64_t *)written = number;
  tidegate_finish *finish;
  check(tidegate_partition_finish(out, NULL, &finish));
  check(tidegate_finish_wait(finish, TIDEGATE_FOREVER));
  tidegate_finish_free(finish);
  return NULL;
}

// Checks records for so many seconds, or up to the end. Returns the number that comes next.
static uint64_t consume(tidegate_gate *gate, uint64_t number, double seconds) {
  const tidegate_item *item;
  for (double end = now() + seconds; now() < end;) {
    for (int items = 0; items < 16; items++) {
      if (check(tidegate_gate_read(gate, TIDEGATE_FOREVER, &item)) == TIDEGATE_END) {
        return number;
      }
      for (size_t index = 0; index < item->count; index++, number++) {
        const uint64_t *words = item->records[index].data;
        uint64_t count = item->records[index].size / 8, sum = 0;
        for (size_t i = 0; i < count; i++) {
          sum += words[i];
        }
        require(words[0] == number && sum == count * number + count * (count - 1) / 2, "a wrong record");
      }
    }
  }
  return number;
}

int main(int argc, char **argv) {
  require(argc == 6, "usage: ordinary SIZE --warmup SECONDS --seconds SECONDS");
  record_bytes = strtoul(argv[1], NULL, 10);
  require(record_bytes > 0 && record_bytes % 8 == 0, "SIZE must be a multiple of 8");
  tidegate_node *consumer;
  tidegate_gate *gate;
  pin(0);
  check(tidegate_node_start((const char *[]){"listen=127.0.0.1:0", NULL}, &producer));
  pin(1);
  check(tidegate_node_start(NULL, &consumer));
  tidegate_channel channel = {.address = tidegate_node_address(producer, 0), .partition = "p"};
  check(tidegate_gate_open(consumer, &channel, 1, NULL, &gate));
  pthread_t writer;
  uint64_t written;
  require(pthread_create(&writer, NULL, produce, &written) == 0, "cannot start a thread");

  uint64_t first = consume(gate, 0, atof(argv[3]));
  double start = now();
  uint64_t last = consume(gate, first, atof(argv[5]));
  double seconds = now() - start;
  __atomic_store_n(&stop.is_set, true, __ATOMIC_RELAXED);
  uint64_t all = consume(gate, last, 1e9);
  pthread_join(writer, NULL);
  require(all == written, "records were lost");
  printf("{\"records\": %.0f, \"seconds\": %f, \"records_per_second\": %f}\n", (double)(last - first),
         seconds, (last - first) / seconds);
  tidegate_gate_free(gate);
  tidegate_node_free(consumer);
  tidegate_node_free(producer);
}
