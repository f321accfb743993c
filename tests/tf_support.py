"""Helpers for the tests of the TensorFlow backend."""

import collections
import functools

import tensorflow as tf


def count_ops(graph_def):
    """How often each op occurs, in the graph and in the functions it holds. Ours go by kernel."""
    functions = graph_def.library.function
    nodes = [*graph_def.node, *(node for function in functions for node in function.node_def)]
    return collections.Counter(
        f"FastNorm:{node.attr['kernel'].s.decode()}" if node.op == "FastNormCall" else node.op
        for node in nodes
    )


def traced_ops(function, *specs):
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    return count_ops(traced.graph.as_graph_def())


def native(ops):
    return {op for op in ops if op.startswith("FastNorm")}


@functools.cache
def two_replicas():
    """One for all tests, with collective keys that the guide's own strategy doesn't reuse."""

    class Mirrored(tf.distribute.MirroredStrategy):
        _collective_key_base = 1000

    return Mirrored(["CPU:0", "CPU:1"])


def per_replica(strategy, values):
    return strategy.experimental_distribute_values_from_function(
        lambda context: tf.nest.map_structure(tf.constant, values[context.replica_id_in_sync_group])
    )


def exact_moments(x, axes, keepdims=False):
    """TensorFlow 2.18 stops the mean's gradient inside the variance, which spoils second ones."""
    return tf.reduce_mean(x, axes, keepdims), tf.math.reduce_variance(x, axes, keepdims)


def give_exact_moments(*norms):
    for norm in norms:
        norm._moments = lambda x, _: exact_moments(x, [0, 1, 2])
