// Wrong arguments get a code and a message, and leave the handles usable.
#include "check.h"

static void options(void) {
  tidegate_node *node;
  REFUSED(tidegate_node_start(OPTIONS("colour=red"), &node), "colour");
  CHECK(!node);
  REFUSED(tidegate_node_start(OPTIONS("io_threads=many"), &node), "io_threads");
  REFUSED(tidegate_node_start(OPTIONS("liveness_timeout=-1"), &node), "liveness_timeout");
  REFUSED(tidegate_node_start(OPTIONS("name=\xff"), &node), "name");
  REFUSED(tidegate_node_start(OPTIONS("hunter2"), &node), "name=value");
  CHECK(!strstr(tidegate_error_message(), "hunter2"));
  REFUSED(tidegate_node_start(OPTIONS("key_file=/dev/null"), &node), "chain_file");
  CHECK(tidegate_node_start(OPTIONS("listen=no port"), &node) == TIDEGATE_INVALID_ADDRESS);
}

static void nulls(pair p) {
  tidegate_partition *out;
  tidegate_gate *gate;
  tidegate_input *input;
  tidegate_finish *finish;
  const tidegate_item *item;
  int fd;
  REFUSED(tidegate_node_start(NULL, NULL), "NULL");
  REFUSED(tidegate_partition_open(NULL, "q", NULL, &out), "node");
  REFUSED(tidegate_partition_open(p.producer, NULL, NULL, &out), "name");
  REFUSED(tidegate_gate_open(p.consumer, NULL, 1, NULL, &gate), "channels");
  REFUSED(tidegate_gate_open(p.consumer, &(tidegate_channel){0}, 1, NULL, &gate), "partition");
  REFUSED(tidegate_input_open(NULL, NULL, NULL, &input), "gate");
  REFUSED(tidegate_write(NULL, 0, "x", 1, 0), "partition");
  REFUSED(tidegate_write(p.out, 0, NULL, 1, 0), "data");
  REFUSED(tidegate_write_gather(p.out, 0, &(tidegate_bytes){NULL, 1}, 1, 0), "data");
  REFUSED(tidegate_emit(p.out, 0, NULL, 0), "event");
  REFUSED(tidegate_partition_finish(NULL, NULL, &finish), "partition");
  REFUSED(tidegate_finish_wait(NULL, 0), "finish");
  REFUSED(tidegate_gate_read(p.gate, 0, NULL), "NULL");
  REFUSED(tidegate_input_read(NULL, 0, &item), "input");
  REFUSED(tidegate_gate_fd(NULL, &fd), "gate");
  CHECK(fd == -1 && !tidegate_node_address(NULL, 0) && !tidegate_node_address(p.producer, 1));
  free_pair((pair){0});
}

int main(int argc, char **argv) {
  CHECK(argc > 1 && *tidegate_error_message() == 0);
  options();
  pair p = open_pair(argv[1], NULL);
  nulls(p);
  REFUSED(tidegate_write(p.out, 1, "x", 1, TIDEGATE_FOREVER), "subpartition");
  REFUSED(tidegate_write(p.out, -9, "x", 1, 0), "subpartition");
  REFUSED(tidegate_write(p.out, 0, "x", (size_t)-1, 0), "impossible");
  REFUSED(tidegate_emit(p.out, 0, &(tidegate_event){.kind = 99}, 0), "99");
  REFUSED(tidegate_gate_pause(p.gate, 5, true), "channel");

  tidegate_kept *kept;
  REFUSED(tidegate_gate_keep(p.gate, 0, &kept), "no record");
  OK(tidegate_write(p.out, 0, "usable", 6, 0));
  arrives(p, "usable");
  REFUSED(tidegate_gate_keep(p.gate, 1, &kept), "no record");
  OK(tidegate_gate_pause(p.gate, 0, false));
  REFUSED(tidegate_gate_keep(p.gate, 0, &kept), "no record");

  // A failure with a claim still open.
  void *data;
  tidegate_finish *finish;
  const tidegate_item *item;
  OK(tidegate_claim(p.out, 0, 8, 0, &data));
  OK(tidegate_partition_finish(p.out, "disk on fire", &finish));
  p.out = NULL;
  CHECK(tidegate_gate_read(p.gate, TIDEGATE_FOREVER, &item) == TIDEGATE_PRODUCER_FAILED);
  CHECK(strstr(tidegate_error_message(), "disk on fire") && tidegate_error_channel() == 0);
  tidegate_finish_free(finish);
  free_pair(p);
}
