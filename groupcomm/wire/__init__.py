"""The control protocol as protobuf."""
