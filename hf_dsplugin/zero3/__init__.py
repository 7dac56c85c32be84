"""Where weights rest between uses: partitioned across replicas, on the host, or on disk."""
