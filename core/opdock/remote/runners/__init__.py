"""The runners that come with opdock. Each is a plugin, loaded only when it is named."""
