"""The session in which Keras runs a v1 graph."""

from typing import Any

import tensorflow as tf

from byteps_like._keras.versions import legacy_keras


def current_session() -> Any:
    if legacy_keras() is not None:
        return tf.compat.v1.keras.backend.get_session()
    return tf.compat.v1.get_default_session()


def run_now(ops: Any) -> None:
    if tf.executing_eagerly():
        return
    if (session := current_session()) is None:
        raise RuntimeError("there is no session to run the broadcast in; make one the default")
    session.run(tf.group(ops))
