"""The zip that holds one incident."""
