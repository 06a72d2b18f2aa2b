"""`bpslaunch`, which starts and supervises the processes of a job."""
