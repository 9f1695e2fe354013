"""What `libneuralnetworks.so` calls. `table` states its functions, and the rest is what they do."""
