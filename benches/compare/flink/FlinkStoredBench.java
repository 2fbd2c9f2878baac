import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.util.List;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.runtime.io.network.api.reader.MutableRecordReader;
import org.apache.flink.runtime.io.network.partition.ResultPartitionType;
import org.apache.flink.runtime.io.network.partition.SortMergeResultPartition;
import org.apache.flink.runtime.io.network.partition.consumer.SingleInputGate;

/**
 * Writes a sort-merge partition to its end, and then reads all its subpartitions through local channels.
 *
 * <p>It talks like FlinkExchangeBench, and takes the properties size and channels. Each request gets
 * untimed rounds for as long as its warm-up, and then one timed round.
 */
public final class FlinkStoredBench {
    private static final int CHANNELS = Integer.getInteger("channels", 1);
    private static final long ROUND_BYTES = 512L << 20;
    private static final long RECORDS = ROUND_BYTES / 8 / Words.COUNT;
    /** Records in one call of a method of its own, which the JIT then compiles whole. */
    private static final int BATCH = 256;

    private static void writeBatch(Exchange.Producer producer, Words record) throws IOException {
        for (int i = 0; i < BATCH; i++, record.sequence++) producer.writer.emit(record);
    }

    /** Returns the sum of the sequence numbers. */
    private static long readBatch(MutableRecordReader<Words> reader, Words record) throws Exception {
        long sum = 0;
        for (int i = 0; i < BATCH; i++, sum += record.sequence) {
            if (!reader.next(record)) throw new IOException("a record was lost");
        }
        return sum;
    }

    /** Returns its seconds. */
    private static double round(Exchange.Node node) throws Exception {
        long start = System.nanoTime(), sum = 0;
        Exchange.Producer producer = new Exchange.Producer(node, CHANNELS, -1, ResultPartitionType.BLOCKING);
        if (!(producer.partition instanceof SortMergeResultPartition)) throw new AssertionError("not sort-merge");
        Words record = new Words();
        while (record.sequence < RECORDS) writeBatch(producer, record);
        producer.partition.finish();
        producer.partition.close();

        SingleInputGate gate = Exchange.gate(node, producer.where, CHANNELS, ResultPartitionType.BLOCKING);
        MutableRecordReader<Words> reader = Exchange.reader(gate);
        for (long count = 0; count < RECORDS; count += BATCH) sum += readBatch(reader, record);
        if (sum != RECORDS * (RECORDS - 1) / 2) throw new IOException("a record was lost or repeated");
        double seconds = (System.nanoTime() - start) / 1e9;
        gate.close();
        node.environment.releasePartitionsLocally(List.of(producer.partition.getPartitionId()));
        return seconds;
    }

    private static void serve() throws Exception {
        Configuration configuration = new Configuration();
        configuration.setString("taskmanager.network.compression.codec", "NONE");
        Exchange.Node node = new Exchange.Node(configuration, 256L << 20);
        System.out.println("ready");

        BufferedReader requests = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = requests.readLine()) != null; ) {
            for (double left = Double.parseDouble(line.split(" ")[0]); left > 0; ) left -= round(node);
            double seconds = round(node);
            System.out.println("{\"seconds\":" + seconds + ",\"records\":" + RECORDS + ",\"records_per_second\":"
                    + RECORDS / seconds + ",\"bytes_per_second\":" + ROUND_BYTES / seconds + "}");
        }
    }

    public static void main(String[] args) {
        FlinkExchangeBench.orHalt(FlinkStoredBench::serve);
        Runtime.getRuntime().halt(0);
    }
}
