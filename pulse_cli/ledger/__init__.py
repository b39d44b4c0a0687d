"""What streams and runs share: numbered records, horizons and signatures."""
