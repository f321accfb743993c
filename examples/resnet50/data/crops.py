"""The recipe's crops of a decoded image."""

import tensorflow as tf

_CENTRAL_FRACTION = 224 / 256


def random_crop(image: tf.Tensor, min_area: float, seed: tf.Tensor) -> tf.Tensor:
    """At least `min_area` of the image, at aspect 3/4 to 4/3, flipped half of the time."""
    seeds = tf.random.split(seed)
    begin, size, _ = tf.image.stateless_sample_distorted_bounding_box(
        tf.shape(image),
        bounding_boxes=tf.zeros((1, 0, 4)),
        seed=seeds[0],
        min_object_covered=0.0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(min_area, 1.0),
        use_image_if_no_bounding_boxes=True,
    )
    crop = tf.ensure_shape(tf.slice(image, begin, size), (None, None, 3))
    return tf.image.stateless_random_flip_left_right(crop, seeds[1])


def central_crop(image: tf.Tensor) -> tf.Tensor:
    """The square that scaling the short side to 256 and keeping the central 224 would show."""
    shape = tf.shape(image)[:2]
    short_side = tf.cast(tf.reduce_min(shape), tf.float32)
    side = tf.cast(tf.round(short_side * _CENTRAL_FRACTION), tf.int32)
    top, left = tf.unstack((shape - side) // 2)
    return image[top : top + side, left : left + side]
