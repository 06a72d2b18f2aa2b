"""The exceptions of this package. TensorFlow ops raise `tf.errors` classes instead."""


class UsageError(ValueError):
    """A call was wrong in itself. Ranks whose call was right get MismatchError; the job goes on."""


class SettingsError(ValueError):
    """An environment variable is missing, malformed, or at odds with the rest of the job."""


class JobError(RuntimeError):
    """An exchange between processes failed."""


class MismatchError(JobError):
    """The ranks made different calls under one name. All of them get this, and the job goes on."""


class PeerLostError(JobError):
    """A process of the job died, fell silent or left."""


class DivergenceError(JobError):
    """The ranks' weights differ, and BYTEPS_CHECK_WEIGHTS is `error`. The job is over."""


class DeadlineError(JobError):
    """A wait ran out of time. The job is over."""


class DeadlockError(DeadlineError):
    """The ranks wait for each other in different calls, so the wait could only have run out."""
