"""This host's interfaces and ports, UCX and RDMA, and the job's secret."""
