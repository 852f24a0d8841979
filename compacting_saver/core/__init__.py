"""Messages in, a plan out. Nothing here knows of checkpoints, threads or stores."""
