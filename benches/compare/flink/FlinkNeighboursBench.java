import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.ObjectInputStream;
import java.io.ObjectOutputStream;
import java.net.InetAddress;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.runtime.checkpoint.channel.ChannelStateWriter;
import org.apache.flink.runtime.io.network.api.reader.MutableRecordReader;
import org.apache.flink.runtime.io.network.partition.consumer.SingleInputGate;
import org.apache.flink.runtime.shuffle.ShuffleDescriptor;

/**
 * One remote channel of Flink that never pauses, and idle, stalled or stopped gates that come and go beside it.
 *
 * <p>The consuming JVM takes the command of the producing one as its arguments, so that the two can be
 * in different network namespaces. It prints "ready", and answers each line
 * "WARMUP SECONDS IDLE STALLED STOPPED" with one JSON object. The system properties are size, segment and
 * buffers, as for FlinkExchangeBench; host, the JVM's own address; and settle, the seconds for which a gate
 * reads before it stops.
 */
public final class FlinkNeighboursBench {
    /** What the consuming JVM asks of the producing one. It answers the first three with a new partition. */
    private enum Request { HEALTHY, IDLE, STALLED, CLOSE_NEIGHBOURS }

    private static Exchange.Node node() throws IOException {
        Configuration configuration = new Configuration();
        configuration.setString("taskmanager.memory.segment-size", System.getProperty("segment"));
        long poolBytes = Long.getLong("segment") * Long.getLong("buffers");
        return new Exchange.Node(configuration, poolBytes, InetAddress.getByName(System.getProperty("host")));
    }

    private static Thread spawn(FlinkExchangeBench.Body body) {
        Thread thread = new Thread(() -> FlinkExchangeBench.orHalt(body));
        thread.start();
        return thread;
    }

    private static void writeUntilInterrupted(Exchange.Producer producer) throws IOException {
        try {
            for (Words record = new Words(); !Thread.interrupted(); record.sequence++) producer.writer.emit(record);
        } catch (IOException error) {
            if (!String.valueOf(error.getMessage()).startsWith("Interrupted")) throw error;
        }
    }

    private static void produce() throws Exception {
        Exchange.Node node = node();
        ObjectOutputStream answers = new ObjectOutputStream(System.out);
        List<Exchange.Producer> neighbours = new ArrayList<>();
        List<Thread> writers = new ArrayList<>();
        for (int code; (code = System.in.read()) >= 0; answers.flush()) {
            Request request = Request.values()[code];
            if (request == Request.CLOSE_NEIGHBOURS) {
                writers.forEach(Thread::interrupt);
                for (Thread writer : writers) writer.join();
                for (Exchange.Producer neighbour : neighbours) neighbour.writer.close();
                writers.clear();
                answers.writeObject(null);
                answers.flush();
                // The gates close first, or they would be told of a failure.
                System.in.read();
                for (Exchange.Producer neighbour : neighbours) neighbour.partition.fail(null);
                neighbours.clear();
                continue;
            }
            Exchange.Producer producer = new Exchange.Producer(node, 1, FlinkExchangeBench.DEFAULT_FLUSH_MILLIS);
            if (request != Request.HEALTHY) neighbours.add(producer);
            Thread writer = request == Request.IDLE ? null : spawn(() -> writeUntilInterrupted(producer));
            if (request == Request.STALLED) writers.add(writer);
            answers.writeObject(producer.where);
        }
    }

    private final Exchange.Node node;
    private final Process far;
    private ObjectInputStream answers;
    private final AtomicLong received = new AtomicLong();

    private FlinkNeighboursBench(String[] farCommand) throws IOException {
        far = new ProcessBuilder(farCommand).redirectError(ProcessBuilder.Redirect.INHERIT).start();
        node = node();
    }

    private void tell(Request request) throws IOException {
        far.getOutputStream().write(request.ordinal());
        far.getOutputStream().flush();
    }

    private ShuffleDescriptor ask(Request request) throws Exception {
        tell(request);
        if (answers == null) answers = new ObjectInputStream(far.getInputStream());
        return (ShuffleDescriptor) answers.readObject();
    }

    /** A gate that has asked for its partition, as a reader does before its first record. */
    private SingleInputGate unreadGate(Request request) throws Exception {
        SingleInputGate gate = Exchange.gate(node, ask(request), 1);
        gate.finishReadRecoveredState();
        while (!gate.getStateConsumedFuture().isDone()) gate.pollNext();
        gate.setChannelStateWriter(ChannelStateWriter.NO_OP);
        gate.requestPartitions();
        return gate;
    }

    /** Reads at full speed for a while. The reader is left holding its buffer. */
    private static MutableRecordReader<Words> readAndStop(SingleInputGate gate) throws Exception {
        MutableRecordReader<Words> reader = Exchange.reader(gate);
        long end = System.nanoTime() + (long) (Double.parseDouble(System.getProperty("settle")) * 1e9);
        Words record = new Words();
        for (long expected = 0; System.nanoTime() - end < 0; expected++) {
            if (!reader.next(record) || record.sequence != expected) {
                throw new IOException("a record was lost or repeated");
            }
        }
        return reader;
    }

    private String measure(double warmupSeconds, double seconds, int idle, int stalled, int stopped) throws Exception {
        List<SingleInputGate> gates = new ArrayList<>();
        for (int i = 0; i < idle + stalled; i++) gates.add(unreadGate(i < idle ? Request.IDLE : Request.STALLED));
        List<MutableRecordReader<Words>> readers = new ArrayList<>();
        for (int i = 0; i < stopped; i++) {
            SingleInputGate gate = Exchange.gate(node, ask(Request.STALLED), 1);
            gates.add(gate);
            readers.add(readAndStop(gate));
        }
        // Gates that do not read take the link until their buffers are full.
        int unread = stalled + stopped;
        for (int before = -1, queued; (queued = queuedBuffers(gates)) < unread || queued != before; before = queued) {
            if (unread > 0) Thread.sleep(100);
        }
        Thread.sleep((long) (warmupSeconds * 1e3));
        long first = received.get(), start = System.nanoTime();
        Thread.sleep((long) (seconds * 1e3));
        long records = received.get() - first;
        double elapsed = (System.nanoTime() - start) / 1e9;
        ask(Request.CLOSE_NEIGHBOURS);
        readers.forEach(MutableRecordReader::clearBuffers);
        for (SingleInputGate gate : gates) gate.close();
        tell(Request.CLOSE_NEIGHBOURS);
        return "{\"seconds\":" + elapsed + ",\"records\":" + records + ",\"records_per_second\":" + records / elapsed
                + ",\"bytes_per_second\":" + records / elapsed * Words.COUNT * 8 + "}";
    }

    private static int queuedBuffers(List<SingleInputGate> gates) {
        return gates.stream().mapToInt(SingleInputGate::getNumberOfQueuedBuffers).sum();
    }

    private void consume() throws Exception {
        MutableRecordReader<Words> reader = Exchange.reader(Exchange.gate(node, ask(Request.HEALTHY), 1));
        spawn(() -> {
            for (Words record = new Words(); reader.next(record) && record.sequence == received.get(); ) {
                received.lazySet(record.sequence + 1);
            }
            throw new IOException("a record was lost or repeated");
        });
        System.out.println("ready");
        BufferedReader requests = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = requests.readLine()) != null; ) {
            String[] words = line.split(" ");
            System.out.println(measure(Double.parseDouble(words[0]), Double.parseDouble(words[1]),
                    Integer.parseInt(words[2]), Integer.parseInt(words[3]), Integer.parseInt(words[4])));
        }
    }

    public static void main(String[] args) {
        FlinkExchangeBench.orHalt(() -> {
            if (args.length == 0) produce();
            else new FlinkNeighboursBench(args).consume();
        });
        Runtime.getRuntime().halt(0);
    }
}
