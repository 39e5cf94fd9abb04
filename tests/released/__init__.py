"""What release 0.1.0 does, seen through the public interface alone."""
