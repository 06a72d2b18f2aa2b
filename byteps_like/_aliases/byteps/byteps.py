"""`--alias byteps` puts this folder on PYTHONPATH."""

import byteps_like

byteps_like.alias("byteps")
