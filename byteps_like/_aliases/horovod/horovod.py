"""`--alias horovod` puts this folder on PYTHONPATH."""

import byteps_like
from byteps_like._keras.advice import advise_at_exit

advise_at_exit()
byteps_like.alias("horovod")
