// A second gate goes on exactly where the first one stopped, in the middle of a run.
#include "check.h"

int main(int argc, char **argv) {
  CHECK(argc > 1);
  tidegate_node *node = listening(argv[1]);
  tidegate_partition *out;
  tidegate_finish *finish;
  OK(tidegate_partition_open(node, "log", OPTIONS("store=folder", "store_replace=true"), &out));
  for (int i = 0; i < 5000; i++) {
    OK(tidegate_write(out, 0, &i, sizeof i, TIDEGATE_FOREVER));
  }
  OK(tidegate_partition_finish(out, NULL, &finish));
  OK(tidegate_finish_wait(finish, TIDEGATE_FOREVER));
  tidegate_finish_free(finish);
  tidegate_node_free(node);

  node = listening(argv[1]);
  OK(tidegate_node_serve(node, "folder"));
  tidegate_channel channel = {tidegate_node_address(node, 0), "log", 0, "record:10"};
  tidegate_gate *first, *second;
  OK(tidegate_gate_open(node, &channel, 1, NULL, &first));
  int count = (int)next(first)->count;
  OK(tidegate_gate_position(first, 0, &channel.position));
  OK(tidegate_gate_open(node, &channel, 1, OPTIONS("reconnect=true"), &second));
  CHECK(*(const int *)next(second)->records->data == 10 + count);
  CHECK(*(const int *)next(first)->records->data == 10 + count);
  tidegate_gate_free(first);
  tidegate_gate_free(second);
  tidegate_node_free(node);
}
