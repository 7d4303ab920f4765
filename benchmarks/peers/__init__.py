"""One driver for each engine that runs the four workloads. Only a measuring process imports a driver."""
