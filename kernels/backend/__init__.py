"""The devices, their dtypes and threads, and the settings of this process."""
