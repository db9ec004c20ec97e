"""What a step costs, in time and in memory, beside what the hardware allows."""
