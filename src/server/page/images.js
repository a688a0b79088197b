// The images of a message, as data URLs.

const KEPT_BYTES = 300_000;
const LONGEST_SIDE = 2048;

function readAsUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/** A small file stays as it is. Others become JPEGs, since chats are kept in a few megabytes of storage. */
export async function imageUrl(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= KEPT_BYTES && /^image\/(jpeg|png|webp)$/.test(file.type)) return readAsUrl(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = new OffscreenCanvas(Math.ceil(bitmap.width * scale), Math.ceil(bitmap.height * scale));
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return readAsUrl(await canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 }));
}

export const imageView = (url, index) => Object.assign(new Image(), { src: url, alt: `Image ${index + 1}` });

/** In OpenAI's shape, with the images before the text. */
export function contentOf({ content, images = [] }) {
  if (!images.length) return content;
  return [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: content }];
}
