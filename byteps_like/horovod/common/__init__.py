"""What `horovod.common` offers to programs."""
