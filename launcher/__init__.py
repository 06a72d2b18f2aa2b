"""`bpslaunch`, which starts and supervises a job, and `bpsctl`, which measures and plans one."""
