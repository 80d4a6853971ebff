async function fetchWithRetry(url, options = {}) {
  var attempts = options.attempts || 3;
  var delay = options.delay || 200;
  for (var i = 0; i < attempts; i++) {
    try {
      var response = await fetch(url, options);
      if (response.ok) {
        return await response.json();
      }
      if (response.status < 500) {
        throw new Error("Request failed with status " + response.status);
      }
    } catch (error) {
      if (i === attempts - 1) {
        throw error;
      }
    }
    await new Promise((resolve) => setTimeout(resolve, delay * 2 ** i));
  }
  throw new Error("No attempts left for " + url);
}
