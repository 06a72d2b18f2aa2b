"""The control plane: messages to the scheduler, the rendezvous, and the shares."""
