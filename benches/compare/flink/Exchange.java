import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.util.List;
import java.util.concurrent.Executors;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.configuration.MemorySize;
import org.apache.flink.metrics.groups.UnregisteredMetricsGroup;
import org.apache.flink.runtime.clusterframework.types.ResourceID;
import org.apache.flink.runtime.deployment.InputGateDeploymentDescriptor;
import org.apache.flink.runtime.deployment.ResultPartitionDeploymentDescriptor;
import org.apache.flink.runtime.deployment.TaskDeploymentDescriptorFactory.ShuffleDescriptorAndIndex;
import org.apache.flink.runtime.executiongraph.ExecutionAttemptID;
import org.apache.flink.runtime.executiongraph.IndexRange;
import org.apache.flink.runtime.io.network.*;
import org.apache.flink.runtime.io.network.api.reader.MutableRecordReader;
import org.apache.flink.runtime.io.network.api.writer.*;
import org.apache.flink.runtime.io.network.partition.*;
import org.apache.flink.runtime.io.network.partition.consumer.SingleInputGate;
import org.apache.flink.runtime.jobgraph.IntermediateDataSetID;
import org.apache.flink.runtime.jobgraph.IntermediateResultPartitionID;
import org.apache.flink.runtime.shuffle.*;
import org.apache.flink.util.concurrent.ScheduledExecutorServiceAdapter;

/** One partition, pipelined by default, and the gate that reads all its subpartitions, with no scheduler. */
final class Exchange {
    private static final String[] TMP = {System.getProperty("java.io.tmpdir")};

    /** The network side of one task manager. */
    static final class Node {
        final ResourceID id = ResourceID.generate();
        final NettyShuffleEnvironment environment;
        final InetSocketAddress address;

        Node(Configuration configuration, long poolBytes) throws IOException {
            this(configuration, poolBytes, InetAddress.getLoopbackAddress());
        }

        Node(Configuration configuration, long poolBytes, InetAddress host) throws IOException {
            environment = new NettyShuffleServiceFactory().createShuffleEnvironment(new ShuffleEnvironmentContext(
                    configuration, id, new MemorySize(poolBytes), false, host, 1, TMP, new TaskEventDispatcher(),
                    new UnregisteredMetricsGroup(), Runnable::run,
                    new ScheduledExecutorServiceAdapter(Executors.newSingleThreadScheduledExecutor())));
            address = new InetSocketAddress(host, environment.start());
        }

        ShuffleIOOwnerContext task() {
            return environment.createShuffleIOOwnerContext(
                    "bench", ExecutionAttemptID.randomId(), new UnregisteredMetricsGroup());
        }
    }

    private static final ResultPartitionType TYPE = ResultPartitionType.PIPELINED_BOUNDED;

    /** The producing half. Records go round robin over the channels. With a flush interval of 0, each is flushed. */
    static final class Producer {
        final ShuffleDescriptor where;
        final ResultPartition partition;
        final RecordWriter<Words> writer;

        Producer(Node from, int channels, int flushMillis) throws IOException {
            this(from, channels, flushMillis, TYPE);
        }

        Producer(Node from, int channels, int flushMillis, ResultPartitionType type) throws IOException {
            IntermediateDataSetID dataSet = new IntermediateDataSetID();
            IntermediateResultPartitionID id = new IntermediateResultPartitionID(dataSet, 0);
            where = new NettyShuffleDescriptor(from.id,
                    new NettyShuffleDescriptor.NetworkPartitionConnectionInfo(from.address, 0),
                    new ResultPartitionID(id, ExecutionAttemptID.randomId()));
            PartitionDescriptor what = new PartitionDescriptor(dataSet, 1, id, type, channels, 0, false, true, false);
            partition = from.environment.createResultPartitionWriters(from.task(),
                    List.of(new ResultPartitionDeploymentDescriptor(what, where, 32768))).get(0);
            partition.setup();
            writer = new RecordWriterBuilder<Words>()
                    .setChannelSelector(new RoundRobinChannelSelector<>())
                    .setTimeout(flushMillis)
                    .build(partition);
        }
    }

    /** The gate lists the partition once per channel, and channel c reads subpartition c. */
    static SingleInputGate gate(Node to, ShuffleDescriptor where, int channels) throws IOException {
        return gate(to, where, channels, TYPE);
    }

    static SingleInputGate gate(Node to, ShuffleDescriptor where, int channels, ResultPartitionType type)
            throws IOException {
        IntermediateDataSetID dataSet = where.getResultPartitionID().getPartitionId().getIntermediateDataSetID();
        ShuffleDescriptorAndIndex[] sources = new ShuffleDescriptorAndIndex[channels];
        for (int c = 0; c < channels; c++) sources[c] = new ShuffleDescriptorAndIndex(where, c);
        InputGateDeploymentDescriptor wanted = new InputGateDeploymentDescriptor(dataSet, type, 0, sources) {
            @Override
            public IndexRange getConsumedSubpartitionRange(int c) {
                return new IndexRange(c, c);
            }
        };
        SingleInputGate gate = to.environment.createInputGates(to.task(), (a, b, c) -> {}, List.of(wanted)).get(0);
        if (gate.getNumberOfInputChannels() != channels) {
            throw new AssertionError("the gate has " + gate.getNumberOfInputChannels() + " channels");
        }
        gate.setup();
        return gate;
    }

    static MutableRecordReader<Words> reader(SingleInputGate gate) {
        return new MutableRecordReader<>(gate, TMP);
    }

    final RecordWriter<Words> writer;
    final MutableRecordReader<Words> reader;

    Exchange(Node from, Node to, int channels, int flushMillis) throws IOException {
        Producer producer = new Producer(from, channels, flushMillis);
        writer = producer.writer;
        reader = reader(gate(to, producer.where, channels));
    }
}
