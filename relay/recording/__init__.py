"""From what the gateway saw to stored captures, records and exports."""
