// One thread writes and reads many times the pool, and waits only in poll. It keeps some records.
#include "check.h"

enum { COUNT = 20000, KEEP_EVERY = 100, WORDS = 256 };

int main(int argc, char **argv) {
  CHECK(argc > 1);
  pair p = open_pair(argv[1], OPTIONS("pool_bytes=1048576"));
  struct pollfd fds[2] = {{.events = POLLIN}, {.events = POLLIN}};
  OK(tidegate_partition_fd(p.out, &fds[0].fd));
  OK(tidegate_gate_fd(p.gate, &fds[1].fd));

  tidegate_kept *kept[COUNT / KEEP_EVERY];
  int record[WORDS] = {0}, written = 0, read = 0, refusals = 0;
  while (read < COUNT) {
    CHECK(poll(fds, 2, -1) > 0);
    if (fds[0].revents) {
      OK(tidegate_partition_clear_fd(p.out));
      for (; written < COUNT; written++) {
        record[0] = record[WORDS - 1] = written;
        tidegate_code code = tidegate_write(p.out, 0, record, sizeof record, 0);
        if (code == TIDEGATE_BACKPRESSURE) {
          refusals++;
          break;
        }
        OK(code);
      }
    }
    const tidegate_item *item;
    tidegate_code code;
    while (fds[1].revents && (code = tidegate_gate_read(p.gate, 0, &item)) != TIDEGATE_TIMED_OUT) {
      OK(code);
      for (size_t i = 0; i < item->count; i++, read++) {
        CHECK(*(const int *)item->records[i].data == read);
        if (read % KEEP_EVERY == 0) {
          OK(tidegate_gate_keep(p.gate, i, &kept[read / KEEP_EVERY]));
        }
      }
    }
  }
  CHECK(refusals > 0);
  tidegate_code code;
  while ((code = tidegate_write(p.out, 0, record, sizeof record, 1000000)) == TIDEGATE_OK) {
  }
  CHECK(code == TIDEGATE_BACKPRESSURE);

  close(fds[0].fd);
  close(fds[1].fd);
  free_pair(p);
  for (int i = 0; i < COUNT / KEEP_EVERY; i++) {
    tidegate_bytes bytes = tidegate_kept_bytes(kept[i]);
    CHECK(bytes.size == sizeof record && ((const int *)bytes.data)[WORDS - 1] == i * KEEP_EVERY);
    tidegate_kept_free(kept[i]);
  }
}
