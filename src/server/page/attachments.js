// The images that wait in the composer, as data URLs. They are chosen, pasted or dropped.
import { byId, element } from "./dom.js";

export const attachedImages = () =>
  [...byId("attachments").querySelectorAll("img")].map((image) => image.src);

export function setAttachedImages(urls) {
  byId("attachments").replaceChildren(...urls.map(thumbnail));
}

function thumbnail(url) {
  const onclick = (event) => event.currentTarget.remove();
  return element("button", { type: "button", title: "Remove", onclick },
                 element("img", { src: url, alt: "Remove this image" }));
}

function attach(file) {
  if (byId("attach").hidden || !file.type.startsWith("image/")) {
    byId("error").textContent = `This model cannot read ${file.name}.`;
    return;
  }
  const reader = new FileReader();
  reader.onload = () => byId("attachments").append(thumbnail(reader.result));
  reader.onerror = () => (byId("error").textContent = `${file.name}: ${reader.error.message}`);
  reader.readAsDataURL(file);
}

function takeFiles(event, files) {
  if (files.length > 0) event.preventDefault();
  [...files].forEach(attach);
}

export function startAttachments() {
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = (event) => {
    takeFiles(event, event.target.files);
    event.target.value = "";  // so that the same file can be chosen again
  };
  byId("prompt").onpaste = (event) => {
    // Office programs copy a picture of the text along with it.
    if (!event.clipboardData.getData("text/plain")) takeFiles(event, event.clipboardData.files);
  };
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => takeFiles(event, event.dataTransfer.files);
}
