"""What a run is, with no I/O, clock or user code: records, the state they fold into, and what to do next."""
