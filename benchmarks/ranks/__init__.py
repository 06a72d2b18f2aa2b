"""What each rank of a measured job runs. Peers run it in their own environments."""
