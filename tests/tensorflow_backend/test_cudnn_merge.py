"""Grappler merges the framework route's ops into cuDNN's single kernel, on a virtual GPU."""

import json

from support import run_python

# A process of its own: TensorFlow reads the persistent mode and the oneDNN setting only once.
SCRIPT = """
    import json, sys
    import keras, tensorflow as tf
    from tensorflow.core.protobuf import config_pb2, device_properties_pb2, meta_graph_pb2
    from tensorflow.python.grappler import cluster, tf_optimizer
    import keras_fastnorm as fastnorm
    from support import residual_network

    def optimized_norms(model):
        @tf.function(input_signature=[[tf.TensorSpec(x.shape) for x in model.inputs]])
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(x if len(x) > 1 else x[0], training=True))
            return tape.gradient(loss, model.trainable_weights)

        traced = step.get_concrete_function()
        meta = meta_graph_pb2.MetaGraphDef(graph_def=traced.graph.as_graph_def())
        # A running function's arguments tell Grappler the variables' shapes; here nodes must.
        shapes = {id(v.handle): v.shape for v in model.weights}
        handles = {inner.op.name: shapes[id(outer)] for outer, inner in traced.graph.captures}
        for node in meta.graph_def.node:
            node.device = "/device:GPU:0"
            if node.name in handles:
                node.op = "VarHandleOp"
                node.attr["dtype"].type = tf.float32.as_datatype_enum
                node.attr["shape"].shape.CopyFrom(handles[node.name].as_proto())
                node.attr["shared_name"].s = node.name.encode()
        fetches = [*traced.outputs, *traced.graph.control_outputs]
        meta.collection_def["train_op"].node_list.value.extend(f.name for f in fetches)
        gpu = device_properties_pb2.NamedDevice(name="/device:GPU:0")
        gpu.properties.type = "GPU"
        gpu.properties.environment["architecture"] = "8"
        config = config_pb2.ConfigProto()
        options = config.graph_options.rewrite_options
        options.remapping = options.AGGRESSIVE
        graph = tf_optimizer.OptimizeGraph(config, meta, cluster=cluster.Cluster(devices=[gpu]))
        return sorted(
            [node.op, node.attr["num_side_inputs"].i, node.attr["activation_mode"].s.decode()]
            for node in graph.node
            if "FusedBatchNorm" in node.op
        )

    fastnorm.setup("mixed_float16", persistent=sys.argv[1] == "on")
    a, b = keras.Input((8, 8, 4)), keras.Input((8, 8, 4))
    norm = fastnorm.FusedBatchNormalization(activation="relu")
    projection = fastnorm.FusedBatchNormalization()(keras.layers.Conv2D(4, 1)(b))
    y = norm(keras.layers.Conv2D(4, 1)(a), residual=projection)
    models = {"network": residual_network(fused=True), "two inputs": keras.Model([a, b], y)}
    models["large maps"] = residual_network(fused=True, size=32)  # its batch is not folded
    print(json.dumps({name: optimized_norms(model) for name, model in models.items()}))
"""


def optimized_norms(persistent):
    environment = {"KERAS_FASTNORM_ROUTE": "framework", "TF_ENABLE_ONEDNN_OPTS": "0"}
    return json.loads(run_python(SCRIPT, persistent, **environment))


def merged(side_inputs):
    ops = ("_FusedBatchNormEx", "_FusedBatchNormGradEx")
    return [[op, count, "Relu"] for op in ops for count in side_inputs]


def test_norm_add_and_relu_merge_in_both_directions():
    norms = optimized_norms("on")
    # Three of the five norms have only a ReLU, and two have a residual as well.
    assert norms["network"] == norms["large maps"] == merged([0, 0, 0, 1, 1])
    # The projection's norm has nothing to merge with.
    alone = [["FusedBatchNormGradV3", 0, ""], ["FusedBatchNormV3", 0, ""]]
    assert norms["two inputs"] == alone + merged([1])


def test_the_merge_needs_the_persistent_mode():
    norms = optimized_norms("off")["network"]
    assert {op for op, *_ in norms} == {"FusedBatchNormV3", "FusedBatchNormGradV3"}
