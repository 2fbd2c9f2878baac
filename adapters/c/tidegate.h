// Tidegate moves records between the threads, processes and hosts of a streaming pipeline.
// This file is generated from the Rust source. docs/c.md has examples.
//
// Results. A call that can fail returns a tidegate_code. Unless that is TIDEGATE_OK, the call has set
// its pointer results to NULL, and tidegate_error_message says why.
//
// Pointers. An argument is read only during the call. Each pointer that a call gives out states how
// long it lasts. NULL is an invalid argument, except where a size or a count is 0, for options, and
// for the functions that free. A handle must be freed once, and not used afterwards.
//
// Threads. Each handle states which threads may use it. Handles may be freed in any order. After a
// fork they stay with the parent, and the child gets TIDEGATE_FORKED.
//
// Timeouts are in nanoseconds. 0 never waits, and TIDEGATE_FOREVER waits without a limit.

#ifndef TIDEGATE_H
#define TIDEGATE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A timeout that never runs out. Any negative one means the same.
#define TIDEGATE_FOREVER -1

// In place of a channel's number: the item or the failure belongs to no single channel.
#define TIDEGATE_NO_CHANNEL -1

// Not an event: the item holds records.
#define TIDEGATE_RECORDS 0

// Divides the stream for checkpoint `id`, with a `timestamp` and up to 16 KiB of `payload`. Ids must rise.
#define TIDEGATE_BARRIER 1

// Checkpoint `id` is given up.
#define TIDEGATE_CANCEL_CHECKPOINT 2

// No record before `timestamp` follows.
#define TIDEGATE_WATERMARK 3

// The producer has nothing to say for now, and must not hold watermarks back.
#define TIDEGATE_IDLE 4

// The producer is no longer idle.
#define TIDEGATE_ACTIVE 5

// No more records follow, but barriers may.
#define TIDEGATE_END_OF_DATA 6

// The application's own event: up to 16 KiB of `payload`.
#define TIDEGATE_USER_EVENT 7

// The channel has finished. It cannot be emitted.
#define TIDEGATE_CHANNEL_END 8

// From an input: take the snapshot now, and emit the event downstream as a TIDEGATE_BARRIER.
#define TIDEGATE_SNAPSHOT 9

// From an input: checkpoint `id` is complete here. Store `payload` with the snapshot, to restore from.
#define TIDEGATE_COMPLETED 10

// From an input: checkpoint `id` will never complete. `payload` says why, in UTF-8.
#define TIDEGATE_ABORTED 11

// A barrier's flag: every input must align it, whatever its mode, as for a savepoint.
#define TIDEGATE_ALIGNED 1

// In place of a subpartition's number: every subpartition.
#define TIDEGATE_ALL -1

// In place of a subpartition's number: each subpartition in turn.
#define TIDEGATE_ROUND_ROBIN -2

// What a call came to. Later versions may add failures, which are all negative.
typedef enum tidegate_code {
  // The call did its work.
  TIDEGATE_OK = 0,
  // Every channel has ended, and there is no more to read.
  TIDEGATE_END = 1,
  // The consumer made no room in time. Nothing of the record arrives, so write it again.
  TIDEGATE_BACKPRESSURE = 2,
  // Nothing happened in time. Nothing is lost, so call again.
  TIDEGATE_TIMED_OUT = 3,
  // A failure that has no code of its own.
  TIDEGATE_FAILED = -1,
  // An address has none of the known forms.
  TIDEGATE_INVALID_ADDRESS = -2,
  // An argument or an option is missing, unknown or out of range, or a name is taken.
  TIDEGATE_INVALID_ARGUMENT = -3,
  // The node cannot listen on an address.
  TIDEGATE_LISTEN = -4,
  // The memory budget cannot cover a minimum.
  TIDEGATE_BUDGET = -5,
  // A record or a payload is over its limit. Nothing was written.
  TIDEGATE_RECORD_TOO_LARGE = -6,
  // No node answered at the address before the deadline.
  TIDEGATE_UNREACHABLE = -7,
  // The secret, the certificate, the user or the protocol version was refused.
  TIDEGATE_DENIED = -8,
  // The partition did not appear before the deadline, or has no such subpartition.
  TIDEGATE_PARTITION_NOT_FOUND = -9,
  // The subpartition has, or had, another consumer.
  TIDEGATE_ALREADY_CONSUMED = -10,
  // The producer gave up. The message has its reason.
  TIDEGATE_PRODUCER_FAILED = -11,
  // The consumer left before the end.
  TIDEGATE_CANCELLED = -12,
  // The peer died, shut down, or fell silent.
  TIDEGATE_PEER_LOST = -13,
  // The peer broke the protocol.
  TIDEGATE_PROTOCOL = -14,
  // A stated limit, or one of the operating system's, was reached.
  TIDEGATE_LIMIT = -15,
  // The node has shut down.
  TIDEGATE_SHUTDOWN = -16,
  // The library has a bug. Free the handle.
  TIDEGATE_PANICKED = -17,
  // Stored checkpoint state is damaged, or does not fit.
  TIDEGATE_INVALID_STATE = -18,
  // The operating system refused something.
  TIDEGATE_OS = -19,
  // The handle was inherited through fork.
  TIDEGATE_FORKED = -20,
  // A stored partition no longer holds the position, or never will.
  TIDEGATE_NO_SUCH_POSITION = -21,
} tidegate_code;

// The end of a partition, on its way to the consumers. One thread at a time may use it.
typedef struct tidegate_finish tidegate_finish;

// One consumer's input: any mix of local and remote channels, read fairly as one.
// One thread at a time may use it.
typedef struct tidegate_gate tidegate_gate;

// Turns a gate's barriers into checkpoints, and its watermarks into one clock.
// One thread at a time may use it.
typedef struct tidegate_input tidegate_input;

// A record that outlives its item, its gate and its node. Any number of threads may use it at once.
typedef struct tidegate_kept tidegate_kept;

// One process's endpoint: its memory budget, its partitions and its connections.
// Any number of threads may use it at once.
typedef struct tidegate_node tidegate_node;

// One producer's output, with a subpartition for each consumer. One thread at a time may use it.
typedef struct tidegate_partition tidegate_partition;

// A string that ends with a zero byte.
typedef const char *tidegate_text;

// One subpartition to read.
typedef struct tidegate_channel {
  // Where its node listens. NULL is the gate's own node.
  tidegate_text address;
  tidegate_text partition;
  size_t subpartition;
  // NULL, or where to start in a stored partition: "start", "oldest", "record:N", "barrier:ID", or
  // what tidegate_gate_position gave.
  tidegate_text position;
} tidegate_channel;

// Strings of the form "name=value", with NULL after the last. NULL itself means no options.
// Sizes are in bytes, times in seconds, and switches "true" or "false". An unknown name is refused.
typedef const tidegate_text *tidegate_options;

// A record, and its timestamp if it has one.
typedef struct tidegate_record {
  const void *data;
  size_t size;
  int64_t timestamp;
  bool has_timestamp;
} tidegate_record;

// Some bytes.
typedef struct tidegate_bytes {
  const void *data;
  size_t size;
} tidegate_bytes;

// What travels in order with the records. `kind` says which fields count, and the others are zero.
// Ignore a kind or a flag that you do not know.
typedef struct tidegate_event {
  uint32_t kind;
  uint32_t flags;
  uint64_t id;
  int64_t timestamp;
  struct tidegate_bytes payload;
} tidegate_event;

// A run of records from one channel, or an event. Later versions may add fields at the end.
typedef struct tidegate_item {
  // The channel's place in the list that the gate was opened with, or TIDEGATE_NO_CHANNEL.
  int64_t channel;
  // The records, where they were written or received. Each starts at the partition's alignment.
  const struct tidegate_record *records;
  // At least 1 if the event's kind is TIDEGATE_RECORDS, and otherwise 0.
  size_t count;
  struct tidegate_event event;
} tidegate_item;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why this thread's last call that did not return TIDEGATE_OK ended so, in UTF-8. It is never NULL,
// and lasts until the thread's next such call.
const char *tidegate_error_message(void);

// The channel or subpartition that the same failure belongs to, or TIDEGATE_NO_CHANNEL.
int64_t tidegate_error_channel(void);

// Opens a gate over `count` channels. It does not wait: a read reports a channel that cannot be opened.
// Its options: name, wait (default or spin), request_timeout, reconnect.
enum tidegate_code tidegate_gate_open(const struct tidegate_node *node,
                                      const struct tidegate_channel *channels,
                                      size_t count,
                                      tidegate_options options,
                                      struct tidegate_gate **gate);

// Reads the next run of records or event. The item and all that it points to last until the next call
// on the gate, other than tidegate_gate_keep. Once every channel has ended, it gives TIDEGATE_END.
// A failure with a tidegate_error_channel ends that channel alone, and the next read goes on.
enum tidegate_code tidegate_gate_read(struct tidegate_gate *gate,
                                      int64_t timeout_ns,
                                      const struct tidegate_item **item);

// Keeps record `index` of the last item, in place. Once the channel's kept records hold their allowance
// of buffers it is a copy, so keeping never stalls a channel. A forked child gets its own copy.
enum tidegate_code tidegate_gate_keep(const struct tidegate_gate *gate,
                                      size_t index,
                                      struct tidegate_kept **kept);

// A descriptor for poll or epoll, which the caller closes and never reads. Whenever it is readable, read
// with a timeout of 0 until that gives TIDEGATE_TIMED_OUT, which arms it again.
enum tidegate_code tidegate_gate_fd(struct tidegate_gate *gate, int *fd);

// Stops reading `channel`, or goes on with it. A paused channel holds back only its own producer.
enum tidegate_code tidegate_gate_pause(struct tidegate_gate *gate, size_t channel, bool paused);

// Ends `channel` now. Its producer is told.
enum tidegate_code tidegate_gate_cancel(struct tidegate_gate *gate, size_t channel);

// Where `channel` stands in its stored partition, after the last item. The string lasts until the next
// call on the gate.
enum tidegate_code tidegate_gate_position(struct tidegate_gate *gate, size_t channel, const char **position);

// Cancels the channels that are still open, and frees the gate.
void tidegate_gate_free(struct tidegate_gate *gate);

// Makes an input of `gate`, which is freed whatever the result. `restore` is NULL, or the payload of the
// TIDEGATE_COMPLETED to start from. Its options: mode (exactly_once, at_least_once or unaligned),
//   consumers, alignment_timeout, aligned_first, max_state_bytes, debloat, partial_restart.
enum tidegate_code tidegate_input_open(struct tidegate_gate *gate,
                                       tidegate_options options,
                                       const struct tidegate_bytes *restore,
                                       struct tidegate_input **input);

// As tidegate_gate_read. Barriers come as TIDEGATE_SNAPSHOT, and then TIDEGATE_COMPLETED or
// TIDEGATE_ABORTED. Watermarks and idleness are merged over all channels.
enum tidegate_code tidegate_input_read(struct tidegate_input *input,
                                       int64_t timeout_ns,
                                       const struct tidegate_item **item);

// As tidegate_gate_keep.
enum tidegate_code tidegate_input_keep(const struct tidegate_input *input,
                                       size_t index,
                                       struct tidegate_kept **kept);

// As tidegate_gate_fd. It also becomes readable when a checkpoint's time is up.
enum tidegate_code tidegate_input_fd(struct tidegate_input *input, int *fd);

// While held, reads give no records, but unaligned checkpoints go on.
enum tidegate_code tidegate_input_hold_records(struct tidegate_input *input, bool held);

// As tidegate_gate_pause. Checkpoints go on.
enum tidegate_code tidegate_input_pause(struct tidegate_input *input, size_t channel, bool paused);

// As tidegate_gate_cancel. For checkpoints and watermarks the channel counts as finished.
enum tidegate_code tidegate_input_cancel(struct tidegate_input *input, size_t channel);

// Cancels the channels that are still open, and frees the input.
void tidegate_input_free(struct tidegate_input *input);

// Starts a node. Its options are named after the methods of Rust's NodeBuilder:
//   listen (repeatable), name, memory_budget_bytes, max_window_bytes, max_record_bytes,
//   secret, encrypt, insecure, allow_user (repeatable),
//   spill_threshold_bytes, spill_dir, huge_pages, observable, driver (auto, uring or poll),
//   caller_driven, io_threads, connections, zero_copy_send, congestion_control,
//   liveness_timeout, handshake_timeout,
// and for mutual TLS the paths of three PEM files: chain_file, key_file and authorities_file.
// A secret means TLS on TCP, unless encrypt is false.
enum tidegate_code tidegate_node_start(tidegate_options options, struct tidegate_node **node);

// Where the node's listener `index` listens, with the real port in place of port 0.
// NULL if there is no such listener. The string lasts until the node is freed.
const char *tidegate_node_address(const struct tidegate_node *node, size_t index);

// Serves the partitions that are stored in `folder`, until the node shuts down. One that is still being
// written or has no header is left out, and its consumers are told why. It fails if none can be served.
enum tidegate_code tidegate_node_serve(const struct tidegate_node *node, tidegate_text folder);

// Fails whatever is still open on the node, which ends the waits of other threads.
// It blocks while the last messages leave: a second at most.
enum tidegate_code tidegate_node_shutdown(const struct tidegate_node *node);

// Shuts the node down, and frees it. What was opened on it must still be freed.
void tidegate_node_free(struct tidegate_node *node);

// Opens a partition that consumers find under `name`. It does not wait for any. Its options:
//   subpartitions, alignment, flush (seconds, every_record or manual), compression (lz4),
//   pool_bytes, max_reserve_bytes, key_groups, random_first_turn,
//   store (a folder), and after it store_max_bytes, store_keep_bytes and store_replace.
enum tidegate_code tidegate_partition_open(const struct tidegate_node *node,
                                           tidegate_text name,
                                           tidegate_options options,
                                           struct tidegate_partition **partition);

// The subpartition that owns `key`, as for an i64 in Rust and an int in Python.
enum tidegate_code tidegate_subpartition_of_int(const struct tidegate_partition *partition,
                                                int64_t key,
                                                int64_t *to);

// The subpartition that owns `key`, as for bytes in Rust and Python.
enum tidegate_code tidegate_subpartition_of_bytes(const struct tidegate_partition *partition,
                                                  struct tidegate_bytes key,
                                                  int64_t *to);

// The subpartition that owns `key`, which is UTF-8, as for a str in Rust and Python.
enum tidegate_code tidegate_subpartition_of_text(const struct tidegate_partition *partition,
                                                 tidegate_text key,
                                                 int64_t *to);

// A descriptor for poll or epoll, which the caller closes and never reads. It becomes readable when a
// write that got TIDEGATE_BACKPRESSURE may find room. Then call tidegate_partition_clear_fd, and after
// that try again all that was refused.
enum tidegate_code tidegate_partition_fd(struct tidegate_partition *partition, int *fd);

// Makes the partition's descriptor unreadable. The next write that finds no room arms it.
enum tidegate_code tidegate_partition_clear_fd(struct tidegate_partition *partition);

// Ends every channel after its last record, and frees the partition whatever the result. It never
// waits. With a `failure` the consumers get that reason in place of the end, and with NULL they do not.
enum tidegate_code tidegate_partition_finish(struct tidegate_partition *partition,
                                             tidegate_text failure,
                                             struct tidegate_finish **finish);

// Frees a partition that was not finished. Its consumers get TIDEGATE_PRODUCER_FAILED.
void tidegate_partition_free(struct tidegate_partition *partition);

// Waits until every consumer has read the end or, for a stored partition, until it is durable.
enum tidegate_code tidegate_finish_wait(struct tidegate_finish *finish, int64_t timeout_ns);

// Frees it. That withdraws nothing.
void tidegate_finish_free(struct tidegate_finish *finish);

// The kept record's bytes, which last until it is freed. NULL gives none.
struct tidegate_bytes tidegate_kept_bytes(const struct tidegate_kept *kept);

// Frees it, and so lets its buffer be used again.
void tidegate_kept_free(struct tidegate_kept *kept);

// Copies one record to subpartition `to`, TIDEGATE_ALL or TIDEGATE_ROUND_ROBIN.
// With a timeout of 0, a record over the option max_reserve_bytes may never fit.
enum tidegate_code tidegate_write(struct tidegate_partition *partition,
                                  int64_t to,
                                  const void *data,
                                  size_t size,
                                  int64_t timeout_ns);

// Writes `count` records in order, each with its timestamp if it has one. The timeout is for each.
// `written` counts those that went, whatever the result.
enum tidegate_code tidegate_write_many(struct tidegate_partition *partition,
                                       int64_t to,
                                       const struct tidegate_record *records,
                                       size_t count,
                                       int64_t timeout_ns,
                                       size_t *written);

// Writes `count` parts as one record.
enum tidegate_code tidegate_write_gather(struct tidegate_partition *partition,
                                         int64_t to,
                                         const struct tidegate_bytes *parts,
                                         size_t count,
                                         int64_t timeout_ns);

// Claims `size` bytes of subpartition `to`, up to the option max_reserve_bytes, to fill in place.
// They hold old data. `data` lasts until the claim is committed or abandoned, or the partition is
// finished or freed, which abandons it. Meanwhile other calls that write are refused.
enum tidegate_code tidegate_claim(struct tidegate_partition *partition,
                                  int64_t to,
                                  size_t size,
                                  int64_t timeout_ns,
                                  void **data);

// Writes the claim's first `size` bytes as a record. If `size` is too large, the claim stays open.
enum tidegate_code tidegate_commit(struct tidegate_partition *partition, size_t size);

// Drops the partition's claim, if it has one. Nothing of it arrives.
enum tidegate_code tidegate_abandon(struct tidegate_partition *partition);

// Sends `event` to subpartition `to` or to TIDEGATE_ALL, after the records so far, and flushes.
enum tidegate_code tidegate_emit(struct tidegate_partition *partition,
                                 int64_t to,
                                 const struct tidegate_event *event,
                                 int64_t timeout_ns);

// Makes every record so far visible to its consumer. It never waits.
enum tidegate_code tidegate_flush(struct tidegate_partition *partition);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TIDEGATE_H */
