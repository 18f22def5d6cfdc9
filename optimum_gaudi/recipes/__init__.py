"""One function per task, shared by the command line and the examples."""
