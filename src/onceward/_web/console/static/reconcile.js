// Sends a file as soon as it is chosen, with the time at which it was saved.
"use strict";

const upload = document.getElementById("upload");

upload?.addEventListener("change", () => {
  const input = upload.elements.file;
  const [file] = input.files;
  input.setCustomValidity(file?.size > upload.dataset.largest ? upload.dataset.tooLarge : "");
  if (file) upload.requestSubmit();
});

upload?.addEventListener("submit", () => {
  upload.elements.saved.value = upload.elements.file.files[0].lastModified;
});
