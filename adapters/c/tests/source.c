// The first program of test_languages.py: keyed records, with a barrier after each thousand.
#include "check.h"

int main(int argc, char **argv) {
  CHECK(argc > 1);
  tidegate_node *node = listening(argv[1]);
  tidegate_partition *out;
  OK(tidegate_partition_open(node, "source", OPTIONS("subpartitions=2"), &out));
  int64_t of_text, of_bytes;
  OK(tidegate_subpartition_of_text(out, "Z\xc3\xbcrich", &of_text));
  OK(tidegate_subpartition_of_bytes(out, (tidegate_bytes){"gate", 4}, &of_bytes));
  printf("%s %d %d\n", tidegate_node_address(node, 0), (int)of_text, (int)of_bytes);
  fflush(stdout);

  for (int64_t key = -2500, to; key < 2500;) {
    OK(tidegate_subpartition_of_int(out, key, &to));
    OK(tidegate_write(out, to, &key, sizeof key, TIDEGATE_FOREVER));
    if ((++key + 2500) % 1000 == 0) {
      tidegate_event barrier = {.kind = TIDEGATE_BARRIER, .id = (key + 2500) / 1000, .timestamp = key};
      OK(tidegate_emit(out, TIDEGATE_ALL, &barrier, TIDEGATE_FOREVER));
    }
  }
  tidegate_finish *finish;
  OK(tidegate_partition_finish(out, NULL, &finish));
  OK(tidegate_finish_wait(finish, TIDEGATE_FOREVER));
  tidegate_finish_free(finish);
  tidegate_node_free(node);
}
