"""The lengths of some well-known models' gradients, in the order of their layers."""


def _dense(inputs: int, outputs: int) -> list[int]:
    return [inputs * outputs, outputs]


def _resnet50() -> list[int]:
    def normalised(side: int, inputs: int, outputs: int) -> list[int]:
        return [*_dense(side * side * inputs, outputs), outputs, outputs]

    lengths, inputs = normalised(7, 3, 64), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            lengths += normalised(1, inputs, width) + normalised(3, width, width)
            last = normalised(1, width, 4 * width)
            if block == 0:
                shortcut = normalised(1, inputs, 4 * width)
                last = shortcut[:2] + last[:2] + shortcut[2:] + last[2:]  # as Keras orders them
            lengths += last
            inputs = 4 * width
    return lengths + _dense(inputs, 1000)


def _vgg16() -> list[int]:
    lengths, inputs = [], 3
    for width in [64] * 2 + [128] * 2 + [256] * 3 + [512] * 6:
        lengths += _dense(9 * inputs, width)
        inputs = width
    return lengths + _dense(7 * 7 * 512, 4096) + _dense(4096, 4096) + _dense(4096, 1000)


def _bert_large() -> list[int]:
    width = 1024
    norm = [width, width]
    embeddings = [rows * width for rows in (30522, 512, 2)] + norm
    attention = 4 * _dense(width, width) + norm
    feed_forward = _dense(width, 4 * width) + _dense(4 * width, width) + norm
    return embeddings + 24 * (attention + feed_forward) + _dense(width, width)


MODELS = {"resnet50": _resnet50(), "vgg16": _vgg16(), "bert-large": _bert_large()}
