"""These modules pickle objects so that they mean in a runner what they meant in a client. Daemons never use them."""
